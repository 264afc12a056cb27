server:
  port: 50061
  tls: {client_ca: /etc/swath/tls/ca.crt}
limits:
  spool_bytes: 16GiB
# What clients may have this stage read, beside their uploads:
# allow:
#   urls: ["s3://my-bucket/scenes/"]
