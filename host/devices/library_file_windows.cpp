#include "library_file.hpp"

#include "backplane/win32.hpp"
#include "table_reader.hpp"

namespace backplane {
namespace {

std::string machine_name(WORD machine) {
    switch (machine) {
    case IMAGE_FILE_MACHINE_I386:
        return "x86 (32-bit)";
    case IMAGE_FILE_MACHINE_AMD64:
        return "x86-64";
    case IMAGE_FILE_MACHINE_ARM64:
        return "aarch64";
    default:
        return fmt::format("machine {:#06x}", machine);
    }
}

// A PE file's tables point to where things will lie in memory, as offsets from its base.
class Image {
public:
    explicit Image(const std::filesystem::path &path) : file_(path) {
        const uint64_t start = find_headers();
        headers_ = file_.table<IMAGE_NT_HEADERS64>(start, 1).front();
        const IMAGE_FILE_HEADER &header = headers_.FileHeader;
        if (header.Machine != IMAGE_FILE_MACHINE_AMD64) {
            throw Verdict{PluginStatus::incompatible,
                          fmt::format("it was built for the architecture {}, and this host for "
                                      "x86-64",
                                      machine_name(header.Machine)),
                          "install a build of it for x86-64"};
        }
        if (!(header.Characteristics & IMAGE_FILE_DLL)) {
            throw Verdict{PluginStatus::invalid, "it is a program, and no DLL",
                          "link it as a DLL, or remove it"};
        }
        sections_ = file_.table<IMAGE_SECTION_HEADER>(
            start + offsetof(IMAGE_NT_HEADERS64, OptionalHeader) + header.SizeOfOptionalHeader,
            header.NumberOfSections);
        for (const IMAGE_SECTION_HEADER &section : sections_) {
            file_.require(section.PointerToRawData, section.SizeOfRawData);
        }
    }

    std::vector<std::string> exports() {
        std::vector<std::string> names;
        if (const DWORD address = directory(IMAGE_DIRECTORY_ENTRY_EXPORT)) {
            const auto table = at<IMAGE_EXPORT_DIRECTORY>(address);
            for (uint64_t i = 0; i < table.NumberOfNames; ++i) {
                names.push_back(text_at(at<DWORD>(table.AddressOfNames + i * sizeof(DWORD))));
            }
        }
        return names;
    }

    std::vector<std::string> imports() {
        using Import = IMAGE_IMPORT_DESCRIPTOR;
        std::vector<std::string> names;
        for (uint64_t address = directory(IMAGE_DIRECTORY_ENTRY_IMPORT);
             address != 0 && at<Import>(address).Name != 0; address += sizeof(Import)) {
            names.push_back(text_at(at<Import>(address).Name));
        }
        return names;
    }

private:
    uint64_t find_headers() {
        const std::vector<char> magic = file_.table<char>(0, std::min<uint64_t>(file_.size(), 2));
        if (std::string_view("MZ").starts_with({magic.data(), magic.size()})) {
            const auto start = static_cast<DWORD>(file_.table<IMAGE_DOS_HEADER>(0, 1)[0].e_lfanew);
            if (file_.table<DWORD>(start, 1)[0] == IMAGE_NT_SIGNATURE) {
                return start;
            }
        }
        throw Verdict{PluginStatus::invalid, "it is not a PE file, and so no DLL", if_no_plugin};
    }

    // Returns 0 if the file has no such table.
    DWORD directory(DWORD index) const {
        const IMAGE_OPTIONAL_HEADER64 &header = headers_.OptionalHeader;
        return index < header.NumberOfRvaAndSizes ? header.DataDirectory[index].VirtualAddress : 0;
    }

    uint64_t offset_of(uint64_t address) const {
        for (const IMAGE_SECTION_HEADER &section : sections_) {
            if (const uint64_t within = address - section.VirtualAddress;
                within < section.SizeOfRawData) {
                return section.PointerToRawData + within;
            }
        }
        throw Verdict{PluginStatus::invalid, "one of its tables lies outside its sections",
                      if_no_plugin};
    }

    template <class Element>
    Element at(uint64_t address) {
        return file_.table<Element>(offset_of(address), 1).front();
    }

    std::string text_at(uint64_t address) {
        const uint64_t offset = offset_of(address);
        const auto bytes =
            file_.table<char>(offset, std::min<uint64_t>(MAX_PATH, file_.size() - offset));
        return {bytes.begin(), std::ranges::find(bytes, '\0')};
    }

    TableReader file_;
    IMAGE_NT_HEADERS64 headers_{};
    std::vector<IMAGE_SECTION_HEADER> sections_;
};

} // namespace

LibraryFile read_library_file(const std::filesystem::path &path) {
    try {
        Image image(path);
        return {.exports = image.exports(), .imports = image.imports()};
    } catch (const Verdict &defect) {
        return {.defect = defect};
    }
}

} // namespace backplane
