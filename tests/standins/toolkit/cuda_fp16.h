// Only pointed to, by functions that no stand-in defines.
struct __half;
