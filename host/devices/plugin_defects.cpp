#include <algorithm>
#include <cstdint>
#include <string>

#include <fmt/core.h>

#include "backplane/helpers.h"
#include "backplane/plugin.h"
#include "file_trust.hpp"
#include "graph.hpp"
#include "library_file.hpp"
#include "plugin_defects.hpp"
#include "shared_library.hpp"

namespace backplane {
namespace {

namespace fs = std::filesystem;

// The loader would wait for ever on a pipe.
std::optional<std::string> what_else_it_is(const fs::path &path) {
    std::error_code error;
    switch (fs::status(path, error).type()) {
    case fs::file_type::regular:
        return std::nullopt;
    case fs::file_type::not_found:
        return fs::is_symlink(path, error)
                   ? "it is a link to " + fs::read_symlink(path, error).string() +
                         ", which does not exist"
                   : "there is no file at this path";
    case fs::file_type::none:
        return "it cannot be reached: " + error.message();
    case fs::file_type::directory:
        return "it is a directory";
    case fs::file_type::fifo:
        return "it is a named pipe";
    case fs::file_type::socket:
        return "it is a socket";
    default:
        return "it is a device node";
    }
}

// These lie far above what any version will need, and far below what random bytes give.
constexpr uint32_t largest_struct = 16384;
constexpr uint32_t longest_list = 4096;

struct Pointer {
    template <typename Target>
    Pointer(const char *field, Target *target, bool must_be_set)
        : name(field), address(reinterpret_cast<const void *>(target)), is_required(must_be_set) {}

    const char *name;
    const void *address;
    bool is_required;
};

// Completes "its table ...", or is empty.
std::string flaw_among(std::initializer_list<Pointer> pointers) {
    for (const auto &[name, address, is_required] : pointers) {
        if (!address && is_required) {
            return fmt::format("lacks `{}`", name);
        }
        if (address && !is_mapped(address)) {
            return fmt::format("has garbage in `{}`", name);
        }
    }
    return "";
}

template <typename Struct>
bool is_readable(const Struct *address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(Struct) == 0 && is_mapped(address);
}

std::string flaw_of_table(const bp_plugin &table) {
    const bool has_devices = table.device_count > 0;
    const bool has_caches = has_devices && table.create_cache;
    if (table.device_count > longest_list) {
        return fmt::format("is garbage: it counts {} devices", table.device_count);
    }
    return flaw_among({
        {"name", table.name, has_devices},
        {"version", table.version, false},
        {"devices", has_devices ? table.devices : nullptr, has_devices},
        {"supports", table.supports, has_devices},
        {"estimate", table.estimate, false},
        {"open_session", table.open_session, has_devices},
        {"close_session", table.close_session, has_devices},
        {"create_weight", table.create_weight, has_devices},
        {"destroy_weight", table.destroy_weight, has_devices},
        {"create_cache", table.create_cache, false},
        {"destroy_cache", table.destroy_cache, has_caches},
        {"copy_page", table.copy_page, has_caches},
        {"compile", table.compile, has_devices},
        {"destroy_program", table.destroy_program, has_devices},
        {"submit", table.submit, has_devices},
        {"wait", table.wait, false},
        {"extension", table.extension, false},
        {"shutdown", table.shutdown, false},
        {"sample", table.sample, false},
    });
}

std::string flaw_of_device(const bp_device *offered) {
    if (!is_readable(offered) || offered->struct_size > largest_struct) {
        return "is garbage";
    }
    const bp_device device = at_our_size(*offered);
    const bp_array &properties = device.properties;
    std::string flaw = flaw_among({
        {"family", device.family, true},
        {"description", device.description, true},
        {"driver_version", device.driver_version, false},
        {"pci_address", device.pci_address, false},
        {"properties", properties.count > 0 ? properties.data : nullptr, properties.count > 0},
    });
    for (uint32_t i = 0; i < properties.count && flaw.empty(); ++i) {
        const auto *property = static_cast<const bp_property *>(bp_element(&properties, i));
        if (i == longest_list || properties.stride < sizeof *property || !is_readable(property)) {
            return "has garbage in `properties`";
        }
        flaw = flaw_among(
            {{"properties", property->key, false}, {"properties", property->value, false}});
    }
    return flaw;
}

// A plugin of ABI 1.0 cannot have the function, and is never asked about the operation.
bool claims_sampling_in_vain(const bp_plugin &table, const bp_device *device) {
    if (table.sample || table.abi_minor == 0) {
        return false;
    }
    GraphBuilder builder;
    builder.output(builder.sample(builder.input(256, BP_ROWS_SELECTED)));
    const bp_graph graph = builder.graph().view();
    return table.supports(device, &graph, bp_graph_node(&graph, 0));
}

Verdict malformed(std::string reason) {
    return {PluginStatus::invalid, std::move(reason), "report this to the plugin's author"};
}

} // namespace

std::optional<Verdict> objection_to(const fs::path &file) {
    if (const auto reason = what_else_it_is(file)) {
        return Verdict{PluginStatus::invalid, *reason, "put a plugin's file here, or remove it"};
    }
    if (const auto exposure = exposure_to_other_users(file)) {
        return Verdict{PluginStatus::invalid,
                       "other users could write or replace it, and this process runs as root or "
                       "setuid: " +
                           *exposure,
                       "use `chown root` and `chmod go-w` there, or run as an ordinary user"};
    }
    const LibraryFile library = read_library_file(file);
    if (library.exports && std::ranges::count(*library.exports, BP_PLUGIN_ENTRY_SYMBOL) == 0) {
        return verdict_without_entry();
    }
    return library.defect;
}

Verdict verdict_without_entry() {
    return {PluginStatus::invalid, "it does not export " BP_PLUGIN_ENTRY_SYMBOL,
            "if it is no plugin, move it out of the plugin directory"};
}

std::optional<Verdict> defect_of(const bp_plugin *offered) {
    if (!is_readable(offered)) {
        return malformed("its table is garbage: the entry point returned a bad address");
    }
    if (offered->struct_size > largest_struct || !BP_HAS_FIELD(bp_plugin, offered, abi_minor)) {
        return malformed(
            fmt::format("its table is garbage: it claims {} bytes", offered->struct_size));
    }
    if (offered->abi_major != BP_ABI_MAJOR) {
        return Verdict{PluginStatus::incompatible,
                       fmt::format("it was built for ABI {}.{}, and this host has ABI {}.{}",
                                   offered->abi_major, offered->abi_minor, BP_ABI_MAJOR,
                                   BP_ABI_MINOR),
                       fmt::format("install a build of it for ABI {}", BP_ABI_MAJOR)};
    }
    if (!BP_HAS_FIELD(bp_plugin, offered, submit)) {
        return malformed(
            fmt::format("its table has {} bytes, too few for the functions that every plugin needs",
                        offered->struct_size));
    }
    const bp_plugin table = at_our_size(*offered);
    if (const std::string flaw = flaw_of_table(table); !flaw.empty()) {
        return malformed("its table " + flaw);
    }
    for (uint32_t i = 0; i < table.device_count; ++i) {
        if (const std::string flaw = flaw_of_device(table.devices[i]); !flaw.empty()) {
            return malformed(fmt::format("its device {} {}", i, flaw));
        }
        if (claims_sampling_in_vain(table, table.devices[i])) {
            return malformed(fmt::format(
                "its table lacks `sample`, although its device {} supports BP_OP_SAMPLE", i));
        }
    }
    return std::nullopt;
}

} // namespace backplane
