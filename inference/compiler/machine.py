"""Turn LLVM IR into machine code for this processor, once for each distinct text."""

import threading
from dataclasses import dataclass
from functools import cache, lru_cache

import llvmlite.binding as llvm

_LOCK = threading.Lock()


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    vector_bytes: int


@cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    width = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    return Target(llvm.get_host_cpu_name(), features.flatten(), width)


@lru_cache(maxsize=64)
def machine_code(text: str, target: Target) -> llvm.ExecutionEngine:
    """The code lives as long as the engine. Data are not in the text, so folds share one."""
    with _LOCK:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=target.cpu, features=target.features, opt=2, jit=True
        )
        context = llvm.create_context()
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops are already vector code in their final order, so few passes pay.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return engine
