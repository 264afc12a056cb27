# A plan and an output in, a map out.
call: swath.v1.Postprocess.Fold
host: 127.0.0.1:50063
insecure: true
binary-file: postprocess.bin
total: 400
concurrency: 8
connections: 2
timeout: 120s
max-recv-message-size: 64MiB
max-send-message-size: 64MiB
