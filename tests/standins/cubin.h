// What the stand-in NVRTC calls a cubin: this header, then a shared object.
#pragma once

#include <cstdint>
#include <string_view>

namespace standin {

#ifdef __SANITIZE_ADDRESS__
constexpr bool IS_SANITIZED = true;
#else
constexpr bool IS_SANITIZED = false;
#endif

struct Cubin {
    static constexpr uint32_t MAGIC = IS_SANITIZED ? 0x6e617361 : 0x74736f68;

    uint32_t magic;
    uint32_t architecture;
    uint64_t size;
    uint64_t checksum;
};

inline uint64_t checksum(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

}  // namespace standin
