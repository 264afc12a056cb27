.PHONY: protos
protos:
	.venv/bin/buf lint
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python -m grpc_tools.protoc -Iprotos --python_out=src --mypy_out=quiet:src protos/swath/v1/*.proto
	PATH="$(CURDIR)/.venv/bin:$$PATH" .venv/bin/python -m grpc_tools.protoc -Iprotos --grpc_python_out=src --mypy_grpc_out=quiet:src $$(grep -l '^service ' protos/swath/v1/*.proto)
