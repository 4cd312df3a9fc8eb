/* The cases, which every PE runs. The lists of types are the specification's, apart from the library's table. */
#define _GNU_SOURCE
#include "../support.h"

#define BITWISE_TYPES(X)                                                              \
    X(uint, unsigned) X(ulong, unsigned long) X(ulonglong, unsigned long long)        \
    X(int32, int32_t) X(int64, int64_t) X(uint32, uint32_t) X(uint64, uint64_t)
#define ATOMIC_TYPES(X) \
    BITWISE_TYPES(X) X(int, int) X(long, long) X(longlong, long long) X(size, size_t) X(ptrdiff, ptrdiff_t)
#define WAIT_TYPES(X) ATOMIC_TYPES(X) X(short, short) X(ushort, unsigned short)
#define INTEGER_TYPES(X)                                                              \
    WAIT_TYPES(X) X(char, char) X(schar, signed char) X(uchar, unsigned char)         \
    X(int8, int8_t) X(int16, int16_t) X(uint8, uint8_t) X(uint16, uint16_t)
#define FLOAT_TYPES(X) X(float, float) X(double, double)
#define REAL_TYPES(X) INTEGER_TYPES(X) FLOAT_TYPES(X) X(longdouble, long double)
#define COMPLEX_TYPES(X) X(complexf, float _Complex) X(complexd, double _Complex)

/* Calls a routine in the current one of its four forms. `ctx` numbers the PEs backwards. */
#define CALL(name, routine, pe, ...)                                                  \
    (form == 0   ? shmem_##name##_##routine(__VA_ARGS__, pe)                          \
     : form == 1 ? shmem_ctx_##name##_##routine(ctx, __VA_ARGS__, pes - 1 - (pe))     \
     : form == 2 ? shmem_##routine(__VA_ARGS__, pe)                                   \
                 : shmem_##routine(ctx, __VA_ARGS__, pes - 1 - (pe)))

enum { ROOM = 4 << 20 };

extern int me, pes, next, previous, form;
extern shmem_team_t backwards;
extern shmem_ctx_t ctx;
/* ROOM symmetric bytes: in turn those of the heap, and static ones. */
extern void *room;
/* Whether to try fewer forms and lengths, as in an emulated machine. */
extern int brief;

/* Completes both contexts, and meets the other PEs. */
void meet(void);
/* The same, before and after zeroing so many bytes of the room. */
void *cleared(size_t bytes);

void typed_transfers(void), long_transfers(void), odd_sources(void), order(void);
void typed_atomics(void), contended_atomics(void), locks(void);
void typed_collectives(void), team_collectives(void), active_sets(void);
void typed_waits(void), heap(void), teams(void), contexts(void), threads(void);
