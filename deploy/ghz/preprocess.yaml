# An uploaded chip in, a plan and a prompt out.
call: swath.v1.Preprocess.Prepare
host: 127.0.0.1:50061
insecure: true
binary-file: preprocess.bin
total: 400
concurrency: 8
connections: 2
timeout: 120s
max-recv-message-size: 64MiB
max-send-message-size: 64MiB
