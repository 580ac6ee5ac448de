// Memory that is set aside for the moment when an allocation fails. Failing one request takes
// memory too: its error must be written, and the destructor of a JSON document allocates.
#pragma once

namespace backplane::server {

// From now on a failed allocation frees the reserve before it throws. One that still cannot be
// handled ends the process with a message and status 1. The reserve is never touched, so it takes
// only addresses.
void keep_memory_reserve();

// Sets the reserve aside again if it was freed and there is room. Any thread may call it.
void restore_memory_reserve();

} // namespace backplane::server
