/* What HPX-5 does to the library. */
#include "cases.h"

#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>

static void *map(size_t size)
{
    void *start =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static void on_a_new_thread(void *(*work)(void *), void *argument)
{
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, work, argument) && !pthread_join(thread, NULL));
}

static ucontext_t fibre, carrier;
static int fibre_is_done;

static void change_thread(photon_cid unused)
{
    (void)unused;
    CHECK(!swapcontext(&fibre, &carrier));
}

static void fibre_main(void)
{
    static unsigned char source[100000];
    struct window w = open_window(sizeof source, 0);
    for (uint64_t size = 8; size < sizeof source; size *= 10) {
        fill(source, size, SELF);
        OK(photon_register_buffer(source, size));
        buffer from = describe(source, size);
        change_thread(id(0));
        OK(photon_put_with_completion(NEXT, size, &from, &w.next, id(1), id(2), 0));
        int found = 0, peer;
        photon_cid cid;
        while (!found)
            OK(photon_probe_completion(-1, &found, NULL, &cid, &peer, change_thread, EVQ));
        CHECK(cid.u64 == 1);
        expect(LEDGER, 2, PREVIOUS);
        CHECK(is_filled(w.bytes, size, PREVIOUS));
        OK(photon_get_with_completion(NEXT, size, &from, &w.next, id(3), id(0), NO_RCE));
        change_thread(id(0));
        expect_local(3);
        OK(photon_unregister_buffer(source, size));
        REFUSED(photon_put_with_completion(-1, size, &w.own, &w.next, id(1), id(2), 0), "rank");
        barrier();
    }
    close_window(&w);
    fibre_is_done = 1;
}

static void *carry(void *unused)
{
    CHECK(!swapcontext(&carrier, &fibre));
    return unused;
}

void small_stacks_move_between_threads(void)
{
    enum { GUARD = 64 << 10, STACK = 32 << 10 };
    unsigned char *memory = map(GUARD + STACK), *stack = memory + GUARD;
    CHECK(!mprotect(memory, GUARD, PROT_NONE) && !getcontext(&fibre));
    fill(stack, STACK, 0);
    fibre.uc_stack.ss_sp = stack;
    fibre.uc_stack.ss_size = STACK;
    fibre.uc_link = &carrier;
    makecontext(&fibre, fibre_main, 0);
    while (!fibre_is_done)
        on_a_new_thread(carry, NULL);
    /* A call needs under 16 KiB, and the fibre's own frames under 2. */
    CHECK(is_filled(stack, STACK - (18 << 10), 0));
    CHECK(!munmap(memory, GUARD + STACK));
}

enum { POSTERS = 6, POSTS = 3000 };
static struct window shared;

static void *post_many(void *index)
{
    for (uint64_t n = (uintptr_t)index * POSTS, end = n + POSTS; n < end; n++) {
        buffer from = describe(shared.words + n, 8), to = at(shared.next, (POSTERS * POSTS + n) * 8);
        shared.words[n] = ~n;
        OK(photon_put_with_completion(NEXT, 8, &from, &to, id(n), id(n), 0));
    }
    return NULL;
}

static void *probe_many(void *kind)
{
    char seen[POSTERS * POSTS] = {0};
    for (int count = 0, found, source; count < POSTERS * POSTS; count += found) {
        photon_cid cid;
        OK(photon_probe_completion(-1, &found, NULL, &cid, &source, NULL, (int)(uintptr_t)kind));
        if (!found)
            continue;
        CHECK(cid.u64 < POSTERS * POSTS && !seen[cid.u64]++);
        if ((uintptr_t)kind == LEDGER) {
            CHECK(shared.words[POSTERS * POSTS + cid.u64] == ~cid.u64);
            CHECK(cid.u64 % POSTS == 0 || seen[cid.u64 - 1]);
        }
    }
    return NULL;
}

void many_posters_work_beside_two_probers(void)
{
    pthread_t threads[POSTERS + 2];
    shared = open_window(2 * POSTERS * POSTS * 8, 0);
    CHECK(!pthread_create(&threads[POSTERS], NULL, probe_many, (void *)EVQ));
    CHECK(!pthread_create(&threads[POSTERS + 1], NULL, probe_many, (void *)LEDGER));
    for (uintptr_t i = 0; i < POSTERS; i++)
        CHECK(!pthread_create(&threads[i], NULL, post_many, (void *)i));
    for (int i = 0; i < POSTERS + 2; i++)
        CHECK(!pthread_join(threads[i], NULL));
    close_window(&shared);
}

void a_gibibyte_registers_in_one_call(void)
{
    enum { SIZE = 1 << 30, PIECE = 5000 };
    unsigned char *heap = map(SIZE);
    buffer all[MOST_RANKS];
    OK(photon_register_buffer(heap, SIZE));
    buffer own = describe(heap, SIZE);
    OK(photon_exchange(&own, all, sizeof own));
    buffer end = at(all[NEXT], SIZE - PIECE);
    fill(heap, PIECE, SELF);
    OK(photon_put_with_completion(NEXT, PIECE, &own, &end, id(1), id(2), 0));
    expect_local(1);
    expect(LEDGER, 2, PREVIOUS);
    CHECK(is_filled(heap + SIZE - PIECE, PIECE, PREVIOUS));
    OK(photon_unregister_buffer(heap, SIZE));
    CHECK(!munmap(heap, SIZE));
}

static void *unregister(void *range)
{
    OK(photon_unregister_buffer((void *)((buffer *)range)->addr, ((buffer *)range)->size));
    return NULL;
}

void a_key_outlasts_its_release_by_another_thread(void)
{
    static unsigned char source[10000];
    struct window w = open_window(sizeof source, 0);
    fill(source, sizeof source, SELF);
    OK(photon_register_buffer(source, sizeof source));
    buffer from = describe(source, sizeof source);
    unregister(&from);
    REFUSED(photon_put_with_completion(NEXT, from.size, &from, &w.next, id(1), id(2), 0), "regist");

    OK(photon_register_buffer(source, sizeof source));
    from = describe(source, sizeof source);
    on_a_new_thread(unregister, &from);
    OK(photon_put_with_completion(NEXT, from.size, &from, &w.next, id(1), id(2), 0));
    expect_local(1);
    expect(LEDGER, 2, PREVIOUS);
    CHECK(is_filled(w.bytes, sizeof source, PREVIOUS));
    close_window(&w);
}

void puts_retire_while_the_target_never_probes(void)
{
    enum { SIZE = 2000 };
    struct window w = open_window((LEDGER_ENTRIES + 1) * SIZE, 0);
    fill(w.bytes, SIZE, SELF);
    for (int i = 1; i <= LEDGER_ENTRIES; i++) {
        buffer to = at(w.next, i * SIZE);
        OK(photon_put_with_completion(NEXT, SIZE, &w.own, &to, id(0), id(i), NO_LCE));
    }
    retire();
    OK(photon_exchange(NULL, NULL, 0));
    for (int i = 1; i <= LEDGER_ENTRIES; i++) {
        expect(LEDGER, i, PREVIOUS);
        CHECK(is_filled(w.bytes + i * SIZE, SIZE, PREVIOUS));
    }
    close_window(&w);
}

/* This is how HPX-5 answers a get of a large future. */
void a_later_id_follows_a_retired_bare_put(void)
{
    enum { SIZE = 300000 };
    struct window w = open_window(2 * SIZE, 0);
    buffer to = at(w.next, SIZE);
    fill(w.bytes, SIZE, SELF);
    OK(photon_put_with_completion(NEXT, SIZE, &w.own, &to, id(1), id(0), NO_RCE));
    expect_local(1);
    OK(photon_put_with_completion(NEXT, 0, NULL, NULL, id(0), id(2), NO_LCE));
    expect(LEDGER, 2, PREVIOUS);
    CHECK(is_filled(w.bytes + SIZE, SIZE, PREVIOUS));
    close_window(&w);
}
