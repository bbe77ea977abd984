// The functions that generated kernels chain together, with the CPU's meanings.

INLINE float op_neg(float x) { return -x; }
INLINE float op_abs(float x) { return fabsf(x); }
INLINE float op_sign(float x) { return (float)(x > 0.0f) - (float)(x < 0.0f); }
INLINE float op_floor(float x) { return floorf(x); }
INLINE float op_exp(float x) { return expf(x); }
INLINE float op_log(float x) { return logf(x); }
INLINE float op_sqrt(float x) { return sqrtf(x); }
INLINE float op_sin(float x) { return sinf(x); }
INLINE float op_cos(float x) { return cosf(x); }
INLINE float op_erf(float x) { return erff(x); }
INLINE float op_tanh(float x) { return tanhf(x); }
INLINE float op_sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
INLINE float op_softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }
INLINE float op_relu(float x) { return maximum(x, 0.0f); }
INLINE float op_relu_gradient(float gradient, float y) { return y <= 0.0f ? 0.0f : gradient; }

// The root of 2 over pi.
#define GELU_GAIN 0.7978845608f
#define GELU_BEND 0.044715f

// The normal distribution function, or its stand-in: (1 + tanh(u)) / 2 is the sigmoid of 2u.
template <bool APPROXIMATE> INLINE float gelu_gate(float x) {
    return APPROXIMATE ? op_sigmoid(2.0f * GELU_GAIN * (1.0f + GELU_BEND * x * x) * x)
                       : 0.5f * erff(x * 0.7071067812f) + 0.5f;
}
template <bool APPROXIMATE> INLINE float op_gelu(float x) { return gelu_gate<APPROXIMATE>(x) * x; }
template <bool APPROXIMATE> INLINE float op_gelu_gradient(float gradient, float x) {
    const float gate = gelu_gate<APPROXIMATE>(x);
    const float density = APPROXIMATE ? gate * (1.0f - gate) * 2.0f * GELU_GAIN * (1.0f + 3.0f * GELU_BEND * x * x)
                                      : 0.5f * GELU_GAIN * expf(-0.5f * x * x);
    return gradient * (gate + density * x);
}

// Integers wrap around.
template <class T> INLINE T op_add(T a, T b) { return (T)((u64)a + (u64)b); }
template <class T> INLINE T op_sub(T a, T b) { return (T)((u64)a - (u64)b); }
template <class T> INLINE T op_mul(T a, T b) { return (T)((u64)a * (u64)b); }
template <class T> INLINE T op_maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T op_minimum(T a, T b) { return a < b || a != a ? a : b; }
INLINE float op_add(float a, float b) { return a + b; }
INLINE float op_sub(float a, float b) { return a - b; }
INLINE float op_mul(float a, float b) { return a * b; }
INLINE float op_div(float a, float b) { return a / b; }
INLINE float op_pow(float base, float exponent) {
    return exponent == 1.0f ? base : exponent == 2.0f ? base * base : powf(base, exponent);
}

template <class T> INLINE u8 op_eq(T a, T b) { return a == b; }
template <class T> INLINE u8 op_ne(T a, T b) { return a != b; }
template <class T> INLINE u8 op_lt(T a, T b) { return a < b; }
template <class T> INLINE u8 op_le(T a, T b) { return a <= b; }
template <class T> INLINE u8 op_gt(T a, T b) { return a > b; }
template <class T> INLINE u8 op_ge(T a, T b) { return a >= b; }
template <class T> INLINE T op_select(u8 condition, T a, T b) { return condition ? a : b; }

INLINE float op_round(float x) { return bf16(x); }

// A cast saturates, and takes NaN to 0.
template <class T> INLINE float op_to_float(T x) { return (float)x; }
template <class T> INLINE u8 op_to_u8(T x) { return x >= 255 ? 255 : x > 0 ? (u8)x : 0; }
template <class T> INLINE i64 op_to_i64(T x) { return (i64)x; }
INLINE i64 op_to_i64(float x) {
    const float edge = 9223372036854775808.0f;
    const i64 largest = 0x7fffffffffffffffLL;
    return x != x ? 0 : x >= edge ? largest : x <= -edge ? -largest - 1 : (i64)x;
}
