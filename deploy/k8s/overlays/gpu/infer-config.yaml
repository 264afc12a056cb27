server:
  port: 50062
  tls: {client_ca: /etc/swath/tls/ca.crt}
models:
  flood:
    engine: triton
    options: {address: "127.0.0.1:8001", shared_memory: true}
