#include "cases.h"

#define DONE() (shmem_quiet(), shmem_ctx_quiet(ctx))

/* Each works on the middle one of three words, whose neighbours must stay. */
#define EXTENDED(name, type)                                       \
    static void extended_##name(void)                              \
    {                                                              \
        type *a = (type *)cleared(24) + 1, got[3] = {0};           \
        CALL(name, atomic_set, next, a, (type)-3), DONE();         \
        CHECK(CALL(name, atomic_fetch, next, (const type *)a) == (type)-3); \
        CHECK(CALL(name, atomic_swap, next, a, 5) == (type)-3);    \
        CALL(name, atomic_swap_nbi, next, got, a, 6), DONE();      \
        CALL(name, atomic_fetch_nbi, next, got + 1, a), DONE();    \
        CHECK(got[0] == 5 && got[1] == 6 && got[2] == 0);          \
        form < 2 ? shmem_##name##_set(a, 7, next) : shmem_set(a, 7, next), DONE(); \
        CHECK((form < 2 ? shmem_##name##_swap(a, 8, next) : shmem_swap(a, 8, next)) == 7); \
        CHECK((form < 2 ? shmem_##name##_fetch(a, next) : shmem_fetch(a, next)) == 8);     \
        meet();                                                    \
        CHECK(a[-1] == 0 && a[0] == 8 && a[1] == 0);               \
    }
#define STANDARD(name, type)                                                \
    static void standard_##name(void)                                       \
    {                                                                       \
        type *a = (type *)cleared(24) + 1, got[4] = {0};                    \
        CALL(name, atomic_add, next, a, (type)-2), DONE();                  \
        CALL(name, atomic_inc, next, a), DONE();                            \
        CHECK(CALL(name, atomic_fetch_inc, next, a) == (type)-1);           \
        CHECK(CALL(name, atomic_fetch_add, next, a, 4) == 0);               \
        CHECK(CALL(name, atomic_compare_swap, next, a, 3, 9) == 4);         \
        CHECK(CALL(name, atomic_compare_swap, next, a, 4, 10) == 4);        \
        CALL(name, atomic_compare_swap_nbi, next, got, a, 10, 20), DONE();  \
        CALL(name, atomic_fetch_inc_nbi, next, got + 1, a), DONE();         \
        CALL(name, atomic_fetch_add_nbi, next, got + 2, a, 9), DONE();      \
        CHECK(got[0] == 10 && got[1] == 20 && got[2] == 21 && got[3] == 0); \
        form < 2 ? shmem_##name##_inc(a, next) : shmem_inc(a, next);        \
        form < 2 ? shmem_##name##_add(a, 2, next) : shmem_add(a, 2, next), DONE();               \
        CHECK((form < 2 ? shmem_##name##_finc(a, next) : shmem_finc(a, next)) == 33);            \
        CHECK((form < 2 ? shmem_##name##_fadd(a, 6, next) : shmem_fadd(a, 6, next)) == 34);      \
        CHECK((form < 2 ? shmem_##name##_cswap(a, 40, 1, next) : shmem_cswap(a, 40, 1, next)) == 40); \
        meet();                                                             \
        CHECK(a[-1] == 0 && a[0] == 1 && a[1] == 0);                        \
    }
#define BITWISE(name, type)                                            \
    static void bitwise_##name(void)                                   \
    {                                                                  \
        type *a = (type *)cleared(24) + 1, got[3];                     \
        CALL(name, atomic_or, next, a, 0xf0), DONE();                  \
        CALL(name, atomic_and, next, a, 0x3f), DONE();                 \
        CALL(name, atomic_xor, next, a, 0x11), DONE();                 \
        CHECK(CALL(name, atomic_fetch_or, next, a, 0x03) == 0x21);     \
        CHECK(CALL(name, atomic_fetch_and, next, a, 0x0e) == 0x23);    \
        CHECK(CALL(name, atomic_fetch_xor, next, a, 0x06) == 0x02);    \
        CALL(name, atomic_fetch_or_nbi, next, got, a, 0x0d), DONE();   \
        CALL(name, atomic_fetch_and_nbi, next, got + 1, a, 0x07), DONE();     \
        CALL(name, atomic_fetch_xor_nbi, next, got + 2, a, (type)-1), meet(); \
        CHECK(got[0] == 0x04 && got[1] == 0x0d && got[2] == 0x05);     \
        CHECK(a[-1] == 0 && a[0] == (type)~5 && a[1] == 0);            \
    }
ATOMIC_TYPES(EXTENDED) FLOAT_TYPES(EXTENDED) ATOMIC_TYPES(STANDARD) BITWISE_TYPES(BITWISE)

void typed_atomics(void)
{
#define RUN_EXTENDED(name, type) extended_##name();
#define RUN_STANDARD(name, type) standard_##name();
#define RUN_BITWISE(name, type) bitwise_##name();
    ATOMIC_TYPES(RUN_EXTENDED) FLOAT_TYPES(RUN_EXTENDED) ATOMIC_TYPES(RUN_STANDARD) BITWISE_TYPES(RUN_BITWISE)
    long *word = cleared(8);
    CHECK((shmem_swap)(word, 1, next) == 0 && shmem_long_g(word, next) == 1);
}

/* All PEs, the owner too, draw more tickets than Photon keeps open, and no two get the same. */
void contended_atomics(void)
{
    const int draws = brief ? 100 : 1500;
    long *counter = cleared(24), *sum = counter + 2, *tickets = calloc(draws, sizeof *tickets), own = 0;
    int *halves = (int *)(counter + 1);
    for (int i = 0; i < draws; i++) {
        shmem_long_atomic_fetch_inc_nbi(&tickets[i], counter, 0);
        shmem_int_atomic_add(&halves[i % 2], -1, 0);
    }
    shmem_quiet();
    for (int i = 0; i < draws; i++)
        own += tickets[i] * tickets[i];
    shmem_long_atomic_add(sum, own, 0);
    meet();
    const long all = (long)draws * pes;
    CHECK(me || (*counter == all && halves[0] == -all / 2 && halves[1] == -all / 2));
    CHECK(me || *sum == (all - 1) * all * (2 * all - 1) / 6);
    free(tickets);
}

void locks(void)
{
    long *lock = cleared(32), *count = lock + 2, *served = lock + 3;
    const int turns = brief ? 5 : 30;
    for (int i = 0; i < turns; i++) {
        if (i % 3)
            shmem_set_lock(lock);
        else
            while (shmem_test_lock(lock))
                ;
        shmem_long_p(count, shmem_long_g(count, pes - 1) + 1, pes - 1);
        shmem_clear_lock(lock);
    }
    meet();
    CHECK(*lock == 0 && shmem_long_g(count, pes - 1) == turns * pes);

    /* PE 0 holds it while the others queue in order. Each sees that the one before has asked by a change of the word. */
    lock++;
    if (me == 0)
        shmem_set_lock(lock);
    meet();
    CHECK(me == 0 || shmem_test_lock(lock) == 1);
    meet();
    for (long asked = 0; asked < (me ? me : pes);) {
        asked = 0;
        for (int pe = 0; pe < pes; pe++)
            asked += shmem_long_atomic_fetch(lock, pe) >> 32;
    }
    if (me)
        shmem_set_lock(lock);
    CHECK(shmem_long_atomic_fetch_inc(served, 0) == me);
    shmem_clear_lock(lock);
}
