/* Ways for a program to start, fork and end. usage: lives WAY */
#define _GNU_SOURCE
#include "support.h"

#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static long word = 5, lock, sync_array[SHMEM_SYNC_SIZE];
static char sparse[1 << 30];
static const long constant = 1;
static const long *const relocated = &constant;
static volatile int stops;
static const char *way;

static int is(const char *name) { return !strcmp(way, name); }

static void pass_on(long value)
{
    shmem_barrier_all();
    shmem_long_p(&word, value, (shmem_my_pe() + 1) % shmem_n_pes());
    shmem_barrier_all();
    CHECK(word == value);
}

static void again(void)
{
    int is_up = -1, major, minor;
    char name[SHMEM_MAX_NAME_LEN];
    shmem_info_get_version(&major, &minor), shmem_info_get_name(name);
    CHECK(major == SHMEM_MAJOR_VERSION && minor == SHMEM_MINOR_VERSION && !strcmp(name, SHMEM_VENDOR_STRING));
    for (int life = 0; life < 3; life++) {
        shmem_query_initialized(&is_up);
        CHECK(!is_up);
        shmem_init(), shmem_init(), shmem_finalize();
        shmem_query_initialized(&is_up);
        CHECK(is_up && shmem_malloc(1 << 20));
        pass_on(life);
        shmem_finalize();
    }
}

static void *count_up(void *count)
{
    for (; !stops; ++*(long *)count)
        __atomic_fetch_add(&lock, 1, __ATOMIC_RELAXED);
    return NULL;
}

/* The exit status of a child that runs `work`, or 128 and its signal. */
static int in_child(void (*work)(void))
{
    int status;
    pid_t child = fork();
    if (child == 0)
        work(), exit(0);
    word = 8;
    CHECK(waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void use_own_copy(void)
{
    usleep(20000);
    CHECK(word == 7 && sparse[1 << 29] == 1 && sparse[1 << 28] == 0);
    word = 9, sparse[1 << 29] = 2;
}

static void write_relocated(void) { *(const long *volatile *)&relocated = NULL; }

/* They are mapped although a thread is writing them, stay sparse and read-only, and a child has its own. */
static void statics(void)
{
    long count = 0;
    pthread_t thread;
    struct rusage usage;
    sparse[1 << 29] = 1;
    CHECK(pthread_create(&thread, NULL, count_up, &count) == 0);
    shmem_init();
    stops = 1;
    pthread_join(thread, NULL);
    CHECK(lock == count && word == 5);
    const int next = (shmem_my_pe() + 1) % shmem_n_pes();
    CHECK(shmem_char_g(&sparse[1 << 29], next) == 1);
    CHECK(!!shmem_ptr(&word, next) == (shmem_team_n_pes(SHMEM_TEAM_SHARED) > 1));
    CHECK(shmem_calloc(900, 1 << 20));
    pass_on(7);
    CHECK(in_child(use_own_copy) == 0 && word == 8 && sparse[1 << 29] == 1);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    CHECK(in_child(write_relocated) == 128 + SIGSEGV);
    pass_on(10);
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0 && usage.ru_maxrss < 200 << 10);
    shmem_finalize();
}

/* The last PE does something wrong, or ends. */
static void misbehave(long *block)
{
    long own = 0;
    shmem_ctx_t ctx;
    shmem_team_t team = SHMEM_TEAM_INVALID;
    if (is("bad-pe")) shmem_long_p(&word, 1, shmem_n_pes());
    if (is("negative-pe")) shmem_longdouble_g((long double *)block, -1);
    if (is("stack")) shmem_long_atomic_inc(&own, 0);
    if (is("beyond")) shmem_getmem(&own, block, (size_t)1 << 40, 0);
    if (is("constant")) shmem_long_put((long *)&constant, &own, 1, 0);
    if (is("unaligned")) shmem_int_atomic_fetch((int *)((char *)block + 1), 0);
    if (is("wait-on-stack")) shmem_long_wait_until(&own, SHMEM_CMP_EQ, 1);
    if (is("bad-comparison")) shmem_long_test(&word, 77, 1);
    if (is("bad-free")) shmem_free(block + 1);
    if (is("bad-root")) shmem_long_broadcast(SHMEM_TEAM_WORLD, block, block, 1, -1);
    if (is("bad-team")) shmem_team_sync(team);
    if (is("bad-set")) shmem_barrier(0, 0, 1, sync_array);
    if (is("free-lock")) shmem_clear_lock(&lock);
    if (is("stale-context")) shmem_ctx_create(0, &ctx), shmem_ctx_destroy(ctx), shmem_ctx_long_p(ctx, &word, 1, 0);
    if (is("other-collective")) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, block, block, 1);
    if (is("killed")) raise(SIGKILL);
    if (is("vanished")) _exit(0);
    if (is("failed")) exit(3);
    if (is("left")) exit(0);
    if (is("global-exit")) shmem_global_exit(7);
    if (is("global-success")) shmem_global_exit(0);
    puts("nothing happened");
    exit(91);
}

int main(int argc, char **argv)
{
    way = argc > 1 ? argv[1] : "";
    if (is("again")) {
        again();
    } else if (is("statics")) {
        statics();
    } else if (is("start-pes") || is("forgetful")) {
        is("forgetful") ? shmem_init() : (start_pes(0), start_pes(0));
        /* The others' exits wait for this. */
        if (shmem_my_pe() == 0)
            CHECK(usleep(100000) == 0 && shmem_long_g(&word, shmem_n_pes() - 1) == 5);
    } else if (is("full")) {
        shmem_init();
        CHECK(shmem_malloc(3 << 20) && !shmem_malloc(200000) && shmem_malloc(100000));
        shmem_finalize();
    } else if (is("early")) {
        shmem_barrier_all();
    } else {
        shmem_init();
        long *block = shmem_malloc(64);
        printf("buffered on PE %d\n", shmem_my_pe());
        shmem_barrier_all();
        if (shmem_my_pe() == shmem_n_pes() - 1)
            misbehave(block);
        /* The others are in a collective, in a wait, and outside the library. */
        if (shmem_my_pe() == 0 || is("other-collective"))
            shmem_barrier_all();
        if (shmem_my_pe() == 1)
            shmem_long_wait_until(&word, SHMEM_CMP_EQ, 0);
        while (shmem_my_pe() > 0)
            pause();
        return 92;
    }
    puts("passed");
    return 0;
}
