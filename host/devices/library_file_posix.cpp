#include "library_file.hpp"

#include <link.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include <fmt/core.h>

#include "table_reader.hpp"

// This is the linker's name for the header of the file that holds this code.
extern "C" __attribute__((visibility("hidden"))) const ElfW(Ehdr) __ehdr_start;

namespace backplane {
namespace {

using Header = ElfW(Ehdr);
using Section = ElfW(Shdr);

std::string machine_name(uint16_t machine) {
    constexpr std::pair<uint16_t, const char *> names[] = {
        {EM_386, "x86"},       {EM_X86_64, "x86-64"}, {EM_ARM, "Arm"},   {EM_AARCH64, "aarch64"},
        {EM_PPC64, "PowerPC"}, {EM_RISCV, "RISC-V"},  {EM_S390, "s390"}, {EM_MIPS, "MIPS"}};
    const auto *known = std::ranges::find(names, machine, [](auto entry) { return entry.first; });
    return known == std::end(names) ? fmt::format("machine {}", machine) : known->second;
}

// These three fields lie at the same place in every class of ELF file.
std::string architecture(const Header &header) {
    const bool is_swapped = header.e_ident[EI_DATA] != __ehdr_start.e_ident[EI_DATA];
    return fmt::format(
        "{} ({}-bit{})",
        machine_name(is_swapped ? __builtin_bswap16(header.e_machine) : header.e_machine),
        header.e_ident[EI_CLASS] == ELFCLASS64 ? 64 : 32,
        header.e_ident[EI_DATA] == ELFDATA2MSB ? ", big-endian" : "");
}

Header read_header(TableReader &file) {
    const std::vector<char> start = file.table<char>(0, std::min<uint64_t>(file.size(), SELFMAG));
    if (std::memcmp(start.data(), ELFMAG, start.size()) != 0) {
        throw Verdict{PluginStatus::invalid, "it is not an ELF file, and so no shared object",
                      if_no_plugin};
    }
    const Header header = file.table<Header>(0, 1).front();
    if (const std::string ours = architecture(__ehdr_start); architecture(header) != ours) {
        throw Verdict{PluginStatus::incompatible,
                      fmt::format("it was built for the architecture {}, and this host for {}",
                                  architecture(header), ours),
                      "install a build of it for " + ours};
    }
    if (header.e_type != ET_DYN) {
        throw Verdict{PluginStatus::invalid, "it is an ELF file, but no shared object",
                      "link it with -shared, or remove it"};
    }
    return header;
}

bool is_added_by_linkers(std::string_view name) {
    return name == "_init" || name == "_fini" || name == "_edata" || name == "_end" ||
           name.starts_with("__bss_") || name == "_bss_end__" || name == "__end__";
}

std::vector<std::string> read_exports(TableReader &file, const Section &symbols,
                                      const Section &texts) {
    std::vector<char> names = file.table<char>(texts.sh_offset, texts.sh_size);
    names.push_back('\0');

    std::vector<std::string> exports;
    for (const ElfW(Sym) & symbol :
         file.table<ElfW(Sym)>(symbols.sh_offset, symbols.sh_size / sizeof(ElfW(Sym)))) {
        // Absolute symbols are the names of versions.
        const bool is_defined = symbol.st_shndx != SHN_UNDEF && symbol.st_shndx != SHN_ABS;
        if (is_defined && ELF64_ST_BIND(symbol.st_info) != STB_LOCAL &&
            symbol.st_name < names.size() && !is_added_by_linkers(&names[symbol.st_name])) {
            exports.emplace_back(&names[symbol.st_name]);
        }
    }
    return exports;
}

} // namespace

LibraryFile read_library_file(const std::filesystem::path &path) {
    try {
        TableReader file(path);
        const Header header = read_header(file);
        const auto sections = file.table<Section>(header.e_shoff, header.e_shnum);
        for (const ElfW(Phdr) & segment : file.table<ElfW(Phdr)>(header.e_phoff, header.e_phnum)) {
            if (segment.p_type == PT_LOAD) {
                file.require(segment.p_offset, segment.p_filesz);
            }
        }
        const auto symbols = std::ranges::find(sections, uint32_t{SHT_DYNSYM}, &Section::sh_type);
        if (symbols == sections.end() || symbols->sh_link >= sections.size()) {
            return {};
        }
        return {.exports = read_exports(file, *symbols, sections[symbols->sh_link])};
    } catch (const Verdict &defect) {
        return {.defect = defect};
    }
}

} // namespace backplane
