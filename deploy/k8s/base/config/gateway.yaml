server:
  port: 50051
  http_port: 8080
stages:
  tls:
    ca: /etc/swath/tls/ca.crt
    cert: /etc/swath/tls/client.crt
    key: /etc/swath/tls/client.key
    server_name: swath-stage
  preprocess: {address: "dns:///swath-preprocess:50061"}
  infer: {address: "dns:///swath-infer:50062"}
  postprocess: {address: "dns:///swath-postprocess:50063"}
limits:
  spool_bytes: 16GiB
