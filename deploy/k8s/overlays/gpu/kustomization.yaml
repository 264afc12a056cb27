apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: swath
resources:
  - ../../base
images:
  - {name: swath, newName: swath, newTag: 0.1.0}
  - {name: swath-triton, newName: swath-triton, newTag: 0.1.0}
patches:
  - path: gateway.yaml
  - path: infer.yaml
configMapGenerator:
  - name: swath-infer
    files: [swath.yaml=infer-config.yaml]
