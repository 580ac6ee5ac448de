// The input is a file from before GGUF, and also the second part if it claims to have two.
#include "fuzzing.hpp"

using namespace backplane::test;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_file(scratch() / "model.bin", text_of(data, size));
    write_file(scratch() / "model.bin.1", text_of(data, size));
    open_and_use(scratch() / "model.bin");
    return 0;
}
