# One tile's tensors through the gateway, with no processor.
call: swath.v1.Gateway.Pool
host: 127.0.0.1:50051
insecure: true
binary-file: pool.bin
total: 400
concurrency: 8
connections: 2
timeout: 120s
max-recv-message-size: 64MiB
max-send-message-size: 64MiB
