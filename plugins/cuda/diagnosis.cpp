#include "diagnosis.hpp"

#include <algorithm>

namespace backplane::cuda {
namespace {

struct Meaning {
    int result;
    const char *reason;
    const char *hint;
};

constexpr const char *kReport =
    "report this with the output of --list-devices --verbose; --device none runs on the CPU";
constexpr const char *kOtherKernels =
    "use a build whose BACKPLANE_CUDA_ARCHITECTURES names this card, or, below compute capability "
    "7.5, another plugin";

#ifdef _WIN32
constexpr const char *kAskTheKernel =
    "run it again, and look for nvlddmkm in Event Viewer; --device none runs on the CPU";
constexpr const char *kCheckAccess =
    "check the card in Device Manager, and the limits of any sandbox";
constexpr const char *kRestartDriver = "restart Windows";
#else
constexpr const char *kAskTheKernel =
    "run it again, and look for Xid lines in the kernel's log; --device none runs on the CPU";
constexpr const char *kCheckAccess =
    "check that this user may open /dev/nvidia*, and the limits of any sandbox";
constexpr const char *kRestartDriver =
    "reload its module with `rmmod nvidia_uvm && modprobe nvidia_uvm`, or reboot";
#endif

// By number, since a driver may return codes that the toolkit's header does not have yet.
constexpr Meaning kMeanings[] = {
    {1, "the driver refused an argument", kReport},
    {2, "there is not enough memory",
     "close other programs that use the card, or use a smaller -c, -b or -ngl"},
    {34, "it is the CUDA Toolkit's stub, which is only for linking",
     "take its directory off the library path, or set cuda.driver to the real driver library"},
    {36, "the driver is too old for this call", "update the NVIDIA driver"},
    {46, "the card is reserved for another process, or closed to all",
     "wait for that process, or allow sharing with nvidia-smi --compute-mode=DEFAULT"},
    {100, "the driver sees no card",
     "check CUDA_VISIBLE_DEVICES, that nvidia-smi lists the card, and that a container was given "
     "it"},
    {101, "the driver has no card of that number", "check CUDA_VISIBLE_DEVICES"},
    {200, "the driver cannot read the kernels", "update the NVIDIA driver"},
    {209, "this build has no kernels for the card", kOtherKernels},
    {214, "the card's memory has an error that it cannot correct", kAskTheKernel},
    {218, "the driver cannot compile the kernels for the card", kOtherKernels},
    {221, "the driver's PTX compiler is missing",
     "install the driver's libnvidia-ptxjitcompiler, or use a build whose "
     "BACKPLANE_CUDA_ARCHITECTURES names this card"},
    {222, "the kernels' PTX is newer than the driver", "update the NVIDIA driver"},
    {223, "compiling PTX is switched off",
     "unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT, or use a build whose "
     "BACKPLANE_CUDA_ARCHITECTURES names this card"},
    {304, "a call to the operating system failed", kCheckAccess},
    {700, "a kernel used a bad address", kReport},
    {701, "a kernel needs more registers or threads than the card has", kReport},
    {702, "a kernel ran into the display's time limit",
     "use a smaller -b, or a card that drives no display"},
    {719, "a kernel failed on the card", kAskTheKernel},
    {802, "a service that the driver needs is not ready",
     "on a machine with NVSwitch, start nvidia-fabricmanager of the driver's version"},
    {803, "the library and the kernel module are of different versions",
     "reboot if the driver was just updated, or set cuda.driver to the module's own library"},
    {804, "this forward-compatibility library does not support the card",
     "take its directory off the library path, or set cuda.driver to the system's own library"},
    {999, "the driver failed and does not say why, as it may after a suspend", kRestartDriver},
};

// The first release of the driver for a major version of CUDA.
std::string first_release(int major) {
    switch (major) {
    case 12:
        return " (release 525)";
    case 13:
        return " (release 580)";
    default:
        return "";
    }
}

} // namespace

Diagnosis combine(const std::vector<Diagnosis> &diagnoses) {
    const auto append = [](std::string &list, const std::string &item) {
        if (list.find(item) == std::string::npos) {
            list += (list.empty() ? "" : "; ") + item;
        }
    };
    Diagnosis all;
    for (const Diagnosis &diagnosis : diagnoses) {
        append(all.reason, diagnosis.reason);
        append(all.hint, diagnosis.hint);
    }
    return all;
}

Diagnosis diagnose(int result) {
    const std::string code = "CUDA error " + std::to_string(result);
    const auto *meaning = std::ranges::find(kMeanings, result, &Meaning::result);
    if (meaning == std::end(kMeanings)) {
        return {"the driver answered with " + code, kAskTheKernel};
    }
    return {std::string(meaning->reason) + " (" + code + ")", meaning->hint};
}

std::string version_text(int version) {
    return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

Diagnosis diagnose_old_driver(const std::string &library, int driver_version, int toolkit_version) {
    const int major = toolkit_version / 1000;
    constexpr int kOldestToolkit = 12000;
    return {library + " supports CUDA " + version_text(driver_version) +
                ", and this build needs a driver for CUDA " + version_text(1000 * major) +
                first_release(major) + " or later",
            driver_version < kOldestToolkit
                ? "update the NVIDIA driver"
                : "update the NVIDIA driver, or use a build made with CUDA " +
                      std::to_string(driver_version / 1000)};
}

Diagnosis diagnose_new_ptx(int driver_version, int toolkit_version) {
    return {"the driver supports CUDA " + version_text(driver_version) +
                ", and the kernels' PTX needs one for CUDA " + version_text(toolkit_version) +
                " or later (CUDA error 222)",
            "update the NVIDIA driver, or use a build whose BACKPLANE_CUDA_ARCHITECTURES names "
            "this card"};
}

} // namespace backplane::cuda
