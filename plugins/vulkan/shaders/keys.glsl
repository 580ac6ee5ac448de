// Keys order as the elements of a row rank: by x, and among equals by y, which falls as the index
// rises. Zero is no element.

uvec2 make_key(float value, uint index) {
    return uvec2(order_of(value), ~index);
}

bool is_below(uvec2 a, uvec2 b) {
    return a.x < b.x || (a.x == b.x && a.y < b.y);
}
