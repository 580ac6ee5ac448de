#include "device_query.hpp"

#include <bit>
#include <cstdio>

namespace backplane::cuda {
namespace {

struct Figure {
    const char *key;
    CUdevice_attribute attribute;
    int divisor = 1;
};

constexpr Figure kFigures[] = {
    {"multiprocessors", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
    {"clock_mhz", CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1000},
    {"memory_clock_mhz", CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1000},
    {"memory_bus_bits", CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH},
    {"l2_cache_bytes", CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
    {"constant_memory_bytes", CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY},
    {"shared_memory_per_multiprocessor", CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR},
    {"shared_memory_per_block", CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
    {"registers_per_block", CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK},
    {"warp_size", CU_DEVICE_ATTRIBUTE_WARP_SIZE},
    {"copy_engines", CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT},
    {"max_threads_per_multiprocessor", CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR},
    {"max_threads_per_block", CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK},
};

constexpr Figure kSwitches[] = {
    {"ecc", CU_DEVICE_ATTRIBUTE_ECC_ENABLED},
    {"kernel_time_limit", CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT},
};

// As nvidia-smi prints it, and CUDA_VISIBLE_DEVICES takes it.
std::string uuid_text(const std::array<uint8_t, 16> &uuid) {
    constexpr const char *kDigits = "0123456789abcdef";
    std::string text = "GPU";
    for (size_t i = 0; i < uuid.size(); ++i) {
        if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) {
            text += '-';
        }
        text += {kDigits[uuid[i] / 16], kDigits[uuid[i] % 16]};
    }
    return text;
}

} // namespace

DeviceQuery::DeviceQuery(const Driver &driver, int ordinal) : driver_(driver) {
    check(driver.cuDeviceGet(&device_, ordinal), "find the card");
}

std::optional<int64_t> DeviceQuery::attribute(CUdevice_attribute which) const {
    int value = 0;
    if (driver_.cuDeviceGetAttribute(&value, which, device_) != CUDA_SUCCESS) {
        return std::nullopt;
    }
    return value;
}

std::string DeviceQuery::name() const {
    char name[256] = {};
    check(driver_.cuDeviceGetName(name, sizeof name - 1, device_), "read the card's name");
    return name;
}

std::string DeviceQuery::compute_capability() const {
    return std::to_string(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR).value_or(0)) +
           "." +
           std::to_string(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR).value_or(0));
}

std::string DeviceQuery::pci_address() const {
    const auto domain = attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID);
    const auto bus = attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID);
    const auto slot = attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID);
    char address[32] = {};
    if (domain && bus && slot) {
        std::snprintf(address, sizeof address, "%04x:%02x:%02x.0", static_cast<unsigned>(*domain),
                      static_cast<unsigned>(*bus), static_cast<unsigned>(*slot));
    }
    return address;
}

std::array<uint8_t, 16> DeviceQuery::uuid() const {
    CUuuid uuid{};
    check(driver_.cuDeviceGetUuid_v2(&uuid, device_), "read the card's UUID");
    return std::bit_cast<std::array<uint8_t, 16>>(uuid);
}

bool DeviceQuery::is_integrated() const {
    return attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED).value_or(0) != 0;
}

std::string DeviceQuery::extents(CUdevice_attribute x, CUdevice_attribute y,
                                 CUdevice_attribute z) const {
    const auto text = [&](CUdevice_attribute which) {
        return std::to_string(attribute(which).value_or(0));
    };
    return text(x) + " x " + text(y) + " x " + text(z);
}

Facts DeviceQuery::facts() const {
    Facts facts = {{"uuid", uuid_text(uuid())}, {"compute_capability", compute_capability()}};

    // Memory moves data on both edges of its clock.
    const auto kilohertz = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    const auto bus_bits = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
    if (kilohertz && bus_bits) {
        facts.emplace_back("memory_bandwidth_gb_s",
                           std::to_string(2 * *kilohertz * *bus_bits / 8 / 1'000'000));
    }
    for (const Figure &figure : kFigures) {
        if (const auto value = attribute(figure.attribute)) {
            facts.emplace_back(figure.key, std::to_string(*value / figure.divisor));
        }
    }
    facts.emplace_back("max_block", extents(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X,
                                            CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y,
                                            CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z));
    facts.emplace_back("max_grid", extents(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X,
                                           CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y,
                                           CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z));
    for (const Figure &figure : kSwitches) {
        if (const auto value = attribute(figure.attribute)) {
            facts.emplace_back(figure.key, *value != 0 ? "on" : "off");
        }
    }
    return facts;
}

std::string driver_version_text(const Driver &driver) {
    constexpr std::string_view kStem = "/libcuda.so.";
    const std::string cuda = "CUDA " + version_text(driver.version);
    const size_t stem = driver.path.rfind(kStem);
    const std::string suffix =
        stem == std::string::npos ? "" : driver.path.substr(stem + kStem.size());
    const bool is_release = !suffix.empty() && suffix != "1" && !suffix.starts_with("1.");
    return is_release ? suffix + " (" + cuda + ")" : cuda;
}

} // namespace backplane::cuda
