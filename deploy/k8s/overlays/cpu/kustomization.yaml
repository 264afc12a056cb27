apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: swath
resources:
  - ../../base
images:
  - {name: swath, newName: swath, newTag: 0.1.0}
configMapGenerator:
  - name: swath-infer
    files: [swath.yaml=infer-config.yaml]
