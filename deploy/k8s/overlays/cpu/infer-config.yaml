server:
  port: 50062
  tls: {client_ca: /etc/swath/tls/ca.crt}
models:
  # It ships in the image. docs/kubernetes.md says how to serve another model.
  flood-tiny:
    options: {threads: 4}  # The pod's CPU request. By default it would take the node's.
