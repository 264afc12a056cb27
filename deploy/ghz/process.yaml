# Whole chips in, maps out. The file's requests are sent in turn.
call: swath.v1.Gateway.Process
host: 127.0.0.1:50051
insecure: true
binary-file: process.bin
total: 400
concurrency: 8
connections: 2
timeout: 120s
max-recv-message-size: 64MiB
max-send-message-size: 64MiB
