"""Plants one bug at a time in the OpenCL example, and requires check-plugin to find it.

planted_bugs_test.py HOST COMPILER [PART OF A BUG'S NAME]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

API = Path(__file__).resolve().parents[2] / "plugin-api"
POCL = Path("/etc/OpenCL/vendors/pocl.icd")
SKIPPED = 77

# Each has a name, the text that it replaces, its own text, and a filter for the cases to run.
BUGS = [
    (
        "page numbers of 16 bits",
        "const size_t page = step[",
        "const ushort page = step[",
        "attention 70000 pages",
    ),
    (
        "sequence numbers of 8 bits",
        "const uint sequence = step[",
        "const uchar sequence = step[",
        "attention steps of thousands",
    ),
    (
        "positions of 16 bits",
        "const uint position = step[",
        "const ushort position = step[",
        "attention context of 131072",
    ),
    ("token ids of 16 bits", "const int id = step[", "const short id = step[", "embed 262144 rows"),
    (
        "rows of a matrix in 16 bits",
        "(size_t)i * a.columns + c",
        "(size_t)(ushort)i * a.columns + c",
        "matmul q4_0 66001 rows",
    ),
    (
        "a step of at most 1,024 tokens",
        "if (row >= a.rows) {",
        "if (row >= min(a.rows, 1024u)) {",
        "add steps of thousands",
    ),
    (
        "a norm of at most 8,192 elements",
        "c < a.columns; ++c) {\n        squares",
        "c < min(a.columns, 8192u); ++c) {\n        squares",
        "rms_norm as wide",
    ),
    (
        "a constant epsilon",
        "a.columns + as_float(a.parameters[0])",
        "a.columns + 1e-5f",
        "rms_norm epsilon",
    ),
    (
        "a constant scale of scores",
        "scale = as_float(a.parameters[0])",
        "scale = rsqrt((float)a.head_size)",
        "attention scale",
    ),
    (
        "frequencies from a constant base",
        "* element(w0, TYPE_F32, pair)",
        "* pow(10000.0f, -(float)pair / a.columns)",
        "uneven frequencies",
    ),
    (
        "subnormal scales as zero",
        "return vload_half(0, (global const half *)block) * quant;",
        "return (block[1] & 0x7c ? vload_half(0, (global const half *)block) : 0) * quant;",
        "matmul q8_0 small weights",
    ),
    ("a window one too long", "position + 1 - window", "position - window", "attention window 7"),
    ("ties to the higher index", "x0[c] > best[place - 1]", "x0[c] >= best[place - 1]", "top_k 7"),
    (
        "the previous choice of row 0",
        "choices[-1 - id]",
        "choices[0]",
        "previous choice of all tokens",
    ),
    (
        "any activation is accepted",
        "return kit::is_known(*graph, *node, {kOperations, knows_type}) &&",
        "return node->op == BP_OP_GATED_ACTIVATION ? node->flags == 0 :"
        " kit::is_known(*graph, *node, {kOperations, knows_type}) &&",
        "abi unknown operations",
    ),
    (
        "flags of RoPE are ignored",
        "return kit::is_known(",
        "return node->op == BP_OP_ROPE ? node->parameters.rope.pairing < 2 : kit::is_known(",
        "abi unknown operations",
    ),
    (
        "the estimate leaves out caches",
        "Weight::bytes, Cache::bytes)",
        "Weight::bytes, [](const bp_cache_info &) { return 0; })",
        "estimate",
    ),
    (
        "the estimate counts shared weights twice",
        "= kit::stored_bytes(all,",
        "= graph_count * kit::stored_bytes(all,",
        "estimate",
    ),
    (
        "the estimate leaves out scratch memory",
        "estimate->device += lay_out_values(*graph).bytes + step_bytes(*graph);",
        "",
        "estimate",
    ),
    (
        "weights are never freed",
        "static constexpr uint64_t kRunBytes",
        "~Weight() { buffer.release(); } static constexpr uint64_t kRunBytes",
        "lifetime memory",
    ),
    (
        "caches are never freed",
        "void copy_page(",
        "~Cache() { buffer.release(); } void copy_page(",
        "lifetime memory",
    ),
    (
        "events are never freed",
        "pending_.pop_front();",
        "pending_.front().done.release(); pending_.pop_front();",
        "lifetime steps",
    ),
    (
        "it prints once",
        "const char *source = kSource;",
        'const char *source = kSource; static int once = puts("compiling");',
        "lifetime silence",
    ),
    (
        "a false claim of invariance",
        [".context = &card};", "float sum = w1 ? w1[i] : 0;"],
        [
            '.context = &card}; static bp_property claim = {"invariant_tokens", "8"};'
            " card.device.properties = {&claim, 1, sizeof claim};",
            "float sum = w1 ? w1[i] : a.rows > 4 ? 1e-6f : 0;",
        ],
        "claim invariant",
    ),
    (
        "wait returns at once",
        'check(cl().WaitForEvents(1, &done), "finish a step");',
        "new Pending(std::move(pending_.front()));",
        "matmul f32 64 x 172",
    ),
    (
        "inputs are read after submit returns",
        "std::as_bytes(std::span(copy))",
        "std::as_bytes(std::span(from, copy.size()))",
        "step two in flight",
    ),
    (
        "all rows of an output are written",
        "sizeof(float) * step.output_rows[port]",
        "sizeof(float) * bp_row_count(&shapes_[value], &step)",
        "add in every kind of step",
    ),
    (
        "copy_page copies half a page",
        "to * page_bytes, page_bytes,",
        "to * page_bytes, page_bytes / 2,",
        "attention copy_page",
    ),
]


def build(compiler, folder, replacements):
    sources = {path.name: path.read_text() for path in (API / "opencl").iterdir()}
    for old, new in replacements:
        (name,) = [name for name, text in sources.items() if old in text]
        sources[name] = sources[name].replace(old, new, 1)
    sources["kernels.inc"] = f'R"kernels({sources["kernels.cl"]})kernels"'
    for name, text in sources.items():
        (folder / name).write_text(text)
    flags = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{API}/include", f"-I{API}/kit"]
    plugin = folder / "opencl.so"
    subprocess.run([compiler, *flags, folder / "plugin.cpp", "-o", plugin], check=True)
    return plugin


def main():
    if not POCL.exists() or not Path("/usr/include/CL/cl.h").exists():
        print("skipped: PoCL or the OpenCL headers are not installed")
        return SKIPPED
    host, compiler, *chosen = sys.argv[1:]
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OCL_ICD_VENDORS": str(POCL), "POCL_CACHE_DIR": folder}
        for name, old, new, cases in BUGS:
            if all(word in name for word in chosen):
                pairs = [(old, new)] if isinstance(old, str) else zip(old, new, strict=True)
                plugin = build(compiler, Path(folder), pairs)
                command = [host, "check-plugin", plugin, "--json", "--filter", cases]
                done = subprocess.run(command, env=environment, capture_output=True, check=False)
                reasons = [
                    case["reason"]
                    for case in json.loads(done.stdout)["cases"]
                    if case["status"] == "failed" and "compile the kernels" not in case["reason"]
                ]
                print(f"{name}: {reasons[0] if reasons else 'MISSED'}", flush=True)
                missed += not reasons
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
