#pragma once

namespace backplane {

// For a command that ends within milliseconds, before it starts threads. Setting up a heap for each
// would cost it more than their waiting for one.
void share_one_heap();

} // namespace backplane
