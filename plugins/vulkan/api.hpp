// The Vulkan API, through volk: the loader is opened at run time, and nothing of it is linked.
#pragma once

#include <string>
#include <vector>

#include <volk.h>

#include "backplane/adapter.hpp"
#include "matrix_extension.hpp"

namespace backplane::vulkan {

using plugin::divide_up;
using plugin::round_up;

std::string describe(VkResult result);

inline bool is_out_of_memory(VkResult result) {
    return result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY;
}

// Throws plugin::Failure unless the call succeeded. `action` completes "cannot ...".
void check(VkResult result, const char *action);

// The list that a function gives when called with a count and then with room.
template <class Element, class Function>
std::vector<Element> enumerate(Function function, const Element &blank = {}) {
    uint32_t count = 0;
    function(&count, static_cast<Element *>(nullptr));
    std::vector<Element> elements(count, blank);
    function(&count, elements.data());
    elements.resize(count);
    return elements;
}

bool has_extension(const std::vector<VkExtensionProperties> &extensions, const char *name);

// Puts `next` at the head of the chain of structures that `head` starts.
template <class Head, class Next>
void chain(Head &head, Next &next) {
    next.pNext = const_cast<void *>(static_cast<const void *>(head.pNext));
    head.pNext = &next;
}

} // namespace backplane::vulkan
