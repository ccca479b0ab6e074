"""The names of the kernels."""

from ninfer_cli.gpu.device import KERNEL_FOLDER

FILES = sorted(f"{path.parent.name}_{path.stem}" for path in KERNEL_FOLDER.glob("*/*.cu"))
FP4_ROUTE = {"fp4_inputs", "fp4_weights", "fp4_gemm"}
