// Writes a profile as text for people.
#pragma once

#include "device_limits.hpp"
#include "profile.hpp"

namespace backplane {

struct ProfiledDevice {
    std::string id;
    bool is_cpu = false;
    std::optional<DeviceLimits> limits;
};

// Shows each phase and device against its limits, and what moving the CPU's work could gain.
std::string stage_table(std::string_view title, const StageProfile &stage,
                        std::span<const ProfiledDevice> devices);

// Shows the stages that had any step, and the limits.
std::string profile_table(const Profile &profile, std::span<const ProfiledDevice> devices);

} // namespace backplane
