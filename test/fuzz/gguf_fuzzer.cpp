// The input is a GGUF file. Where a second follows it, they are the two parts of a split model.
#include "fuzzing.hpp"

using namespace backplane::test;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const std::string_view bytes = text_of(data, size);
    const std::filesystem::path first = scratch() / "model-00001-of-00002.gguf";
    write_file(first, bytes);
    write_file(scratch() / "model-00002-of-00002.gguf",
               bytes.substr(std::min(bytes.find("GGUF", 1), size)));
    open_and_use(first);
    return 0;
}
