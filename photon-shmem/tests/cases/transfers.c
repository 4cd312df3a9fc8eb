#include "cases.h"

#include <sys/mman.h>

#define TYPED(name, type)                                                                          \
    static void move_##name(void)                                                                  \
    {                                                                                              \
        type *a = cleared(1024), own[6], got[24] = {0};                                            \
        uint64_t *signal = (uint64_t *)room + 127;                                                 \
        for (int i = 0; i < 6; i++)                                                                \
            own[i] = (type)(10 * me + i + 1);                                                      \
        CALL(name, p, next, a, own[0]);                                                            \
        CALL(name, put, next, a + 1, own, 2);                                                      \
        CALL(name, put_nbi, next, a + 3, own + 2, 2);                                              \
        CALL(name, iput, next, a + 5, own, 2, 3, 2);                                               \
        CALL(name, ibput, next, a + 8, own, 3, 4, 2, 2);                                           \
        CALL(name, put_signal, next, a + 14, own, 2, signal, 5, SHMEM_SIGNAL_SET);                 \
        shmem_fence(), shmem_ctx_fence(ctx);                                                       \
        CALL(name, put_signal_nbi, next, a + 16, own + 5, 1, signal, 2, SHMEM_SIGNAL_ADD);         \
        CHECK(shmem_signal_wait_until(signal, SHMEM_CMP_GT, 5) == 7 && shmem_signal_fetch(signal) == 7); \
        const int sent[18] = {1, 1, 2, 3, 4, 1, 0, 4, 1, 2, 0, 5, 6, 0, 1, 2, 6, 0};               \
        for (int i = 0; i < 18; i++)                                                               \
            CHECK(a[i] == (type)(sent[i] ? 10 * previous + sent[i] : 0));                          \
        meet();                                                                                    \
        got[0] = CALL(name, g, next, (const type *)a + 4);                                         \
        CALL(name, get, next, got + 1, a + 2, 2);                                                  \
        CALL(name, iget, next, got + 3, a + 1, 2, 3, 2);                                           \
        CALL(name, ibget, next, got + 6, a + 8, 4, 3, 2, 2);                                       \
        CALL(name, get_nbi, next, got + 12, a + 15, 2);                                            \
        shmem_quiet(), shmem_ctx_quiet(ctx);                                                       \
        const int fetched[15] = {4, 2, 3, 1, 0, 4, 1, 2, 0, 0, 5, 6, 2, 6, 0};                     \
        for (int i = 0; i < 15; i++)                                                               \
            CHECK(got[i] == (type)(fetched[i] ? 10 * me + fetched[i] : 0));                        \
    }
REAL_TYPES(TYPED)

#define SIZED(routine, suffix, bits, pe, ...)                       \
    (form % 2 ? shmem_ctx_##routine##bits##suffix(ctx, __VA_ARGS__, pes - 1 - (pe)) \
              : shmem_##routine##bits##suffix(__VA_ARGS__, pe))

/* Elements 0 to 3 go there, by four routines, and come back by two. */
#define WHOLE(bits, size)                                                                      \
    static void move_##bits(void)                                                              \
    {                                                                                          \
        char *a = (char *)cleared(1024) + 1, own[64], got[65] = {0};                           \
        uint64_t *signal = (uint64_t *)room + 127;                                             \
        for (int i = 0; i < 64; i++)                                                           \
            own[i] = i + me + 1;                                                               \
        SIZED(put, , bits, next, a, own, 1);                                                   \
        SIZED(put, _nbi, bits, next, a + size, own + size, 1);                                 \
        SIZED(put, _signal, bits, next, a + 2 * size, own + 2 * size, 1, signal, 1, SHMEM_SIGNAL_ADD); \
        SIZED(put, _signal_nbi, bits, next, a + 3 * size, own + 3 * size, 1, signal, 1, SHMEM_SIGNAL_ADD); \
        meet();                                                                                \
        SIZED(get, , bits, next, got, a, 2);                                                   \
        SIZED(get, _nbi, bits, next, got + 2 * size, a + 2 * size, 2);                         \
        meet();                                                                                \
        CHECK(*signal == 2 && !memcmp(got, own, 4 * size) && !got[4 * size] && !a[4 * size]);  \
    }
#define STRIDED(bits, size)                                                                    \
    WHOLE(bits, size)                                                                          \
    static void stride_##bits(void)                                                            \
    {                                                                                          \
        char *a = cleared(1024), own[96], got[97] = {0};                                       \
        for (int i = 0; i < 96; i++)                                                           \
            own[i] = i + me + 1;                                                               \
        SIZED(iput, , bits, next, a, own, 3, 1, 2);                                            \
        SIZED(ibput, , bits, next, a + size, own + 2 * size, 3, 2, 2, 2);                      \
        meet();                                                                                \
        SIZED(iget, , bits, next, got, a, 1, 3, 2);                                            \
        SIZED(ibget, , bits, next, got + 2 * size, a + size, 2, 3, 2, 2);                      \
        CHECK(!memcmp(got, own, 6 * size) && !got[6 * size] && !a[6 * size]);                  \
        move_##bits();                                                                         \
    }
WHOLE(mem, 1) STRIDED(8, 1) STRIDED(16, 2) STRIDED(32, 4) STRIDED(64, 8) STRIDED(128, 16)

void typed_transfers(void)
{
#define RUN(name, type) move_##name();
    REAL_TYPES(RUN)
    move_mem(), stride_8(), stride_16(), stride_32(), stride_64(), stride_128();

    uint64_t *signal = cleared(8);
    form % 2 ? shmem_signal_set(ctx, signal, 40, pes - 1 - next) : shmem_signal_set(signal, 40, next);
    meet();
    form % 2 ? shmem_ctx_signal_add(ctx, signal, 2, pes - 1 - next) : shmem_signal_add(signal, 2, next);
    CHECK(shmem_signal_wait_until(signal, SHMEM_CMP_NE, 40) == 42);
}

static void fill(unsigned char *bytes, size_t len, int seed)
{
    for (size_t i = 0; i < len; i++)
        bytes[i] = (i + seed) % 251;
}

static int is_filled(const unsigned char *bytes, size_t len, int seed)
{
    while (len && bytes[len - 1] == (len - 1 + seed) % 251)
        len--;
    return len == 0;
}

/* Every way for a length, from and to memory that is symmetric and memory that is not. */
void long_transfers(void)
{
    const size_t lens[] = {3, 4096, 4097, 40000, 300001, (1 << 20) + 77};
    unsigned char *plain = malloc(ROOM / 2), *far = (unsigned char *)room + 9;
    for (size_t turn = 0; turn < 2 * (COUNT(lens) - 2 * brief); turn++) {
        size_t len = lens[turn / 2];
        unsigned char *own = turn % 2 ? plain : (unsigned char *)room + ROOM / 2;
        uint64_t *signal = cleared(8);
        fill(own, len, me);
        shmem_putmem_signal(far, own, len, signal, 1, SHMEM_SIGNAL_ADD, next);
        fill(own, len, me + 1);
        shmem_signal_wait_until(signal, SHMEM_CMP_EQ, 1);
        CHECK(is_filled(far, len, previous));
        meet();
        shmem_putmem_nbi(far, own, len, next);
        meet();
        CHECK(is_filled(far, len, previous + 1));
        memset(own, 0, len);
        shmem_getmem(own, far, len, next);
        CHECK(is_filled(own, len, me + 1));
        memset(own, 0, len);
        for (size_t at = 0; at < len; at += 30001)
            shmem_getmem_nbi(own + at, far + at, len - at < 30001 ? len - at : 30001, next);
        shmem_pe_quiet(&next, 1);
        CHECK(is_filled(own, len, me + 1));
    }

    /* More strided elements than one post takes, long blocks, and strides that go down. */
    enum { MANY = 6000 };
    long *a = cleared(3 * MANY * sizeof *a), *own = (long *)plain, *got = own + MANY;
    for (int i = 0; i < MANY; i++)
        own[i] = i + me;
    shmem_long_iput(a, own, 3, 1, MANY, next);
    shmem_long_iput(a + 31, own, -3, 1, 10, next);
    meet();
    for (int i = 0; i < MANY; i++)
        CHECK(a[3 * i] == i + previous && a[3 * i + 1] == (i >= 1 && i <= 10 ? 10 - i + previous : 0) && !a[3 * i + 2]);
    shmem_long_iget(got, a, 1, 3, MANY, next);
    CHECK(!memcmp(got, own, MANY * sizeof *own));
    shmem_long_iget(got, a + 27, 1, -3, 10, next);
    CHECK(got[0] == 9 + me && got[9] == me);
    meet();
    shmem_long_ibput(a, own, 3000, 2000, 2000, 3, next);
    meet();
    shmem_long_ibget(got, a, 2000, 3000, 2000, 3, next);
    CHECK(!memcmp(got, own, MANY * sizeof *own));
    free(plain);
}

/* Constants, pages that go away at once, and nothing at all. */
void odd_sources(void)
{
    static const int numbers[] = {2, 3, 5};
    static const int *const relocated = numbers;
    static uintptr_t address;
    address = (uintptr_t)numbers;
    int *a = cleared(1 << 16);
    uintptr_t found;
    shmem_getmem(&found, &relocated, sizeof found, next);
    CHECK(found == shmem_ulong_g(&address, next));
    CHECK(shmem_int_g(&numbers[2], next) == 5 && shmem_int_atomic_fetch(&numbers[1], next) == 3);
    CHECK(shmem_addr_accessible(numbers, next) && shmem_addr_accessible(a, next) && !shmem_addr_accessible(&found, next));
    shmem_int_put(a, numbers, 3, next);

    int *pages = mmap(NULL, 1 << 15, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pages[8191] = 7;
    shmem_int_put(a + 3, pages, 8192, next);
    munmap(pages, 1 << 15);
    shmem_putmem(NULL, NULL, 0, next);
    shmem_getmem_nbi(NULL, NULL, 0, next);
    shmem_int_iput(NULL, NULL, 1, 1, 0, next);
    meet();
    CHECK(a[2] == 5 && a[8194] == 7);

    int *theirs = shmem_ptr(a, next);
    const int is_near = shmem_team_translate_pe(SHMEM_TEAM_WORLD, next, SHMEM_TEAM_SHARED) >= 0;
    CHECK(shmem_ptr(a, me) == a && !shmem_ptr(&found, me) && !shmem_ptr(a, pes));
    CHECK(!!theirs == (is_near && (next == me || !getenv("STATICS_STAY") || form == 0)));
    CHECK(shmem_team_ptr(backwards, a, pes - 1 - next) == theirs && !shmem_team_ptr(SHMEM_TEAM_INVALID, a, 0));
    theirs ? (void)(theirs[0] = me) : shmem_int_p(a, me, next);
    meet();
    CHECK(a[0] == previous);
}

void order(void)
{
    static long flag;
    long *data = cleared(8192), own[1000];
    flag = 0;
    meet();
    /* The flag never passes the data, nor the answer the reading. Nobody calls the library while it waits. */
    for (long turn = 1; turn <= (pes > 2 || brief ? 3 : 50); turn++) {
        for (int i = 0; i < 1000; i++)
            own[i] = turn;
        shmem_long_put_nbi(data, own, 1000, next);
        shmem_fence();
        turn % 2 ? shmem_long_p(&flag, turn, next) : shmem_long_atomic_set(&flag, turn, next);
        while (__atomic_load_n(&flag, __ATOMIC_ACQUIRE) < turn)
            ;
        CHECK(data[0] == turn && data[999] == turn);
        meet();
    }
    /* After a quiet, a third PE sees it. */
    shmem_long_p(data, -me, next);
    shmem_quiet();
    shmem_long_atomic_set(&flag, -1, previous);
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, -1);
    CHECK(shmem_long_g(data, (me + 2) % pes) == -next);
}
