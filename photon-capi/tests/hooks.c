/* Registers from inside malloc, which must therefore never be entered again. It makes its own
 * bootstrap, and never finalizes: both as HPX-5 does. */
#include "support.h"

#include <pthread.h>
#include <sys/mman.h>

void *__libc_malloc(size_t);
void *__libc_calloc(size_t, size_t);
void *__libc_realloc(void *, size_t);

enum { CHUNK = 1 << 16, CHUNKS = 300 };

static __thread int grow_next, in_hook;
static void *chunks[CHUNKS + 1];
static int count;
static pthread_t main_thread;

static void enter(void)
{
    if (in_hook)
        abort();
    if (!grow_next)
        return;
    grow_next = 0, in_hook = 1;
    void *chunk = mmap(NULL, CHUNK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(photon_register_buffer(chunk, CHUNK));
    chunks[count++] = chunk;
    if (count % 3 == 0) {
        const struct photon_buffer_priv_t *key;
        CHECK(photon_get_buffer_private(&key, 8, &key) == PHOTON_ERROR);
        OK(photon_unregister_buffer(chunks[count - 2], CHUNK));
        REFUSED(photon_unregister_buffer(chunks[count - 2], CHUNK), "not registered");
    }
    in_hook = 0;
}

void *malloc(size_t size)
{
    enter();
    return __libc_malloc(size);
}

void *calloc(size_t members, size_t size)
{
    enter();
    return __libc_calloc(members, size);
}

void *realloc(void *old, size_t size)
{
    enter();
    return __libc_realloc(old, size);
}

static void *grow(void *unused)
{
    grow_next = 1;
    void *volatile block = malloc(1);
    free(block);
    CHECK(!grow_next);
    return unused;
}

static int gather(void *context, void *send, void *receive, int bytes)
{
    CHECK(!context && pthread_equal(pthread_self(), main_thread));
    memcpy(receive, send, bytes);
    return 0;
}

/* A registration during init waits for its end. */
static int meet(void *context)
{
    CHECK(!context && pthread_equal(pthread_self(), main_thread) && !photon_initialized());
    grow(NULL);
    return 0;
}

int main(void)
{
    struct photon_config_t config = configuration(PHOTON_EXCH_EXTERNAL);
    config.address = 0, config.nproc = 1;
    config.exch.barrier = meet, config.exch.allgather = gather;
    main_thread = pthread_self();
    OK(photon_init(&config));
    CHECK(count == 1);

    /* On a new thread, the hook is that thread's first use of the library. */
    for (int i = 0; i < CHUNKS; i++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, grow, NULL) && !pthread_join(thread, NULL));
    }
    buffer from = describe(chunks[0], CHUNK), to = describe(chunks[count - 1], CHUNK);
    fill(chunks[0], CHUNK, 1);
    OK(photon_put_with_completion(0, CHUNK, &from, &to, id(1), id(2), NO_LCE));
    expect(LEDGER, 2, 0);
    CHECK(count == CHUNKS + 1 && is_filled(chunks[count - 1], CHUNK, 1));
    puts("rank 0 of 1 passed");
    return 0;
}
