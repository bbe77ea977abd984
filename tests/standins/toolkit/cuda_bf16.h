// Only pointed to, by functions that no stand-in defines.
struct __nv_bfloat16;
