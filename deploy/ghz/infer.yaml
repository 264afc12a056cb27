# One prompt.
call: swath.v1.Infer.Infer
host: 127.0.0.1:50062
insecure: true
binary-file: infer.bin
total: 400
concurrency: 8
connections: 2
timeout: 120s
max-recv-message-size: 64MiB
max-send-message-size: 64MiB
