"""torch_npu as it behaves on a host without CANN: torch loads it by itself, and loading fails."""

raise ImportError("libhccl.so: cannot open shared object file: No such file or directory")
