apiVersion: apps/v1
kind: Deployment
metadata:
  name: swath-gateway
spec:
  template:
    spec:
      containers:
        - name: swath
          # It holds each prompt in flight: up to 66 for each GPU, at about 13 MB each.
          resources:
            requests: {memory: 4Gi}
            limits: {memory: 10Gi}
