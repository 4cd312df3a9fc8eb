/* What Rust cannot do: arithmetic on long double and complex numbers, and passing a long double. */
#include <stddef.h>
#include <string.h>

#define HIDDEN __attribute__((visibility("hidden")))

_Static_assert(sizeof(long double) == 16, "arithmetic.rs has long double as 16 bytes");

/* The arrays need no alignment, and `out` may be one of the others. */
#define FOLD(name, type, result)                                                          \
    HIDDEN void photon_shmem_##name(char *out, const char *left, const char *right, size_t count) \
    {                                                                                     \
        for (size_t at = 0; at < count * sizeof(type); at += sizeof(type)) {              \
            type a, b;                                                                    \
            memcpy(&a, left + at, sizeof a);                                              \
            memcpy(&b, right + at, sizeof b);                                             \
            a = result;                                                                   \
            memcpy(out + at, &a, sizeof a);                                               \
        }                                                                                 \
    }

FOLD(min_long_double, long double, b < a || a != a ? b : a)
FOLD(max_long_double, long double, b > a || a != a ? b : a)
FOLD(sum_long_double, long double, a + b)
FOLD(prod_long_double, long double, a * b)
FOLD(sum_complex_float, float _Complex, a + b)
FOLD(prod_complex_float, float _Complex, a * b)
FOLD(sum_complex_double, double _Complex, a + b)
FOLD(prod_complex_double, double _Complex, a * b)

/* These are in entries.rs. */
void photon_shmem_put_long_double(const char *routine, size_t ctx, long double *dest, const long double *source, int pe);
void photon_shmem_get_long_double(const char *routine, size_t ctx, long double *dest, const long double *source, int pe);

enum { DEFAULT_CONTEXT = 1 };

HIDDEN void photon_shmem_longdouble_p(long double *dest, long double value, int pe)
{
    photon_shmem_put_long_double("shmem_longdouble_p", DEFAULT_CONTEXT, dest, &value, pe);
}

HIDDEN void photon_shmem_ctx_longdouble_p(size_t ctx, long double *dest, long double value, int pe)
{
    photon_shmem_put_long_double("shmem_ctx_longdouble_p", ctx, dest, &value, pe);
}

HIDDEN long double photon_shmem_longdouble_g(const long double *source, int pe)
{
    long double value;
    photon_shmem_get_long_double("shmem_longdouble_g", DEFAULT_CONTEXT, &value, source, pe);
    return value;
}

HIDDEN long double photon_shmem_ctx_longdouble_g(size_t ctx, const long double *source, int pe)
{
    long double value;
    photon_shmem_get_long_double("shmem_ctx_longdouble_g", ctx, &value, source, pe);
    return value;
}
