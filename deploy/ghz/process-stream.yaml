# A chunked upload. Each call sends all of the file's messages.
call: swath.v1.Gateway.ProcessStream
host: 127.0.0.1:50051
insecure: true
binary-file: process-stream.bin
total: 400
concurrency: 8
connections: 2
timeout: 120s
max-recv-message-size: 64MiB
max-send-message-size: 64MiB
