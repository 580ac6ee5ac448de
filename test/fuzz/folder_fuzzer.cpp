// The input is the files of a Hugging Face folder: its JSON, and its safetensors.
#include "fuzzing.hpp"
#include "packed_folder.hpp"

using namespace backplane::test;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    unpack_folder(text_of(data, size), scratch().path());
    open_and_use(scratch().path());
    return 0;
}
