# What every deployment has. An overlay adds the ConfigMap swath-infer, which names the models.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: swath
labels:
  - pairs:
      app.kubernetes.io/part-of: swath
resources:
  - namespace.yaml
  - gateway.yaml
  - preprocess.yaml
  - infer.yaml
  - postprocess.yaml
patches:
  - path: every-stage.yaml
    target: {kind: Deployment}
# A ConfigMap's name holds the hash of its content, so changing one rolls the pods that read it.
configMapGenerator:
  - name: swath-gateway
    files: [swath.yaml=config/gateway.yaml]
  - name: swath-preprocess
    files: [swath.yaml=config/preprocess.yaml]
  - name: swath-postprocess
    files: [swath.yaml=config/postprocess.yaml]
