#include "cases.h"

#define WAIT(name, routine, ...) (form % 2 ? shmem_##name##_##routine(__VA_ARGS__) : shmem_##routine(__VA_ARGS__))

#define TYPED(name, type)                                                                               \
    static void wait_##name(void)                                                                       \
    {                                                                                                   \
        type *a = cleared(64), each[4] = {1, 7, 3, (type)-1};                                           \
        const int first_out[4] = {1, 0, 0, 0}, second_out[4] = {0, 9, 0, 0}, all_out[4] = {1, 1, 1, 1}; \
        const int is_signed = (type)-1 < 1;                                                             \
        size_t list[4], seen = 0;                                                                       \
        CHECK(!WAIT(name, test, a, SHMEM_CMP_NE, 0) && WAIT(name, test_any, a, 4, NULL, SHMEM_CMP_GT, 0) == SIZE_MAX); \
        meet();                                                                                         \
        for (int i = 0; i < 4; i++)                                                                     \
            shmem_##name##_p(a + i, i < 3 ? (type)(i + 1) : (type)-1, next);                            \
        WAIT(name, wait, a, 0);                                                                         \
        WAIT(name, wait_until, a + 3, is_signed ? SHMEM_CMP_LT : SHMEM_CMP_GT, 0);                      \
        CHECK(WAIT(name, wait_until_any, a, 4, NULL, SHMEM_CMP_EQ, 2) == 1);                            \
        WAIT(name, wait_until_all, a, 4, NULL, SHMEM_CMP_NE, 0);                                        \
        WAIT(name, wait_until_all_vector, a, 4, second_out, SHMEM_CMP_EQ, each);                        \
        CHECK(WAIT(name, test, a, SHMEM_CMP_LE, 1) && WAIT(name, test, a, SHMEM_CMP_GE, 1));            \
        CHECK(!WAIT(name, test, a, SHMEM_CMP_LT, 1) && !WAIT(name, test, a, SHMEM_CMP_GT, 1));          \
        CHECK(WAIT(name, test_all, a, 3, first_out, SHMEM_CMP_GE, 2) && !WAIT(name, test_all, a, 3, NULL, SHMEM_CMP_GE, 2)); \
        CHECK(!WAIT(name, test_all_vector, a, 4, NULL, SHMEM_CMP_EQ, each));                            \
        CHECK(WAIT(name, wait_until_any_vector, a, 4, NULL, SHMEM_CMP_LT, each) == 1);                  \
        CHECK(WAIT(name, test_any_vector, a, 4, second_out, SHMEM_CMP_NE, each) == SIZE_MAX);           \
        CHECK(WAIT(name, wait_until_some, a, 3, list, first_out, SHMEM_CMP_GT, 0) == 2 && list[0] == 1 && list[1] == 2); \
        CHECK(WAIT(name, wait_until_some_vector, a, 4, list, NULL, SHMEM_CMP_EQ, each) == 3 && list[2] == 3); \
        CHECK(WAIT(name, test_some, a, 4, list, NULL, SHMEM_CMP_LE, 1) == 1u + is_signed);              \
        CHECK(WAIT(name, test_some_vector, a, 4, list, NULL, SHMEM_CMP_GT, each) == 0);                 \
        for (int i = 0; i < 4; i++)                                                                     \
            seen |= 1 << WAIT(name, test_any, a, 4, NULL, SHMEM_CMP_NE, 0);                             \
        CHECK(seen == 15);                                                                              \
        WAIT(name, wait_until_all, a, 4, all_out, SHMEM_CMP_EQ, 0);                                     \
        CHECK(WAIT(name, wait_until_any, a, 4, all_out, SHMEM_CMP_EQ, 0) == SIZE_MAX);                  \
        CHECK(WAIT(name, wait_until_some, a, 0, list, NULL, SHMEM_CMP_EQ, 0) == 0);                     \
        CHECK(WAIT(name, test_all, a, 4, all_out, SHMEM_CMP_EQ, 0) == 1);                               \
    }
WAIT_TYPES(TYPED)

void typed_waits(void)
{
#define RUN(name, type) wait_##name();
    WAIT_TYPES(RUN)
    long *word = cleared(8);
    shmem_long_p(word, 1, next);
    (shmem_wait)(word, 0);
    (shmem_wait_until)(word, _SHMEM_CMP_EQ, 1);
}
