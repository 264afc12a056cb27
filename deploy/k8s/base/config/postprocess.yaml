server:
  port: 50063
  tls: {client_ca: /etc/swath/tls/ca.crt}
limits:
  scratch_bytes: 16GiB
# Where clients may have this stage write:
# allow:
#   urls: ["s3://my-bucket/maps/"]
