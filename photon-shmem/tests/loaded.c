/* Loads the library as an interpreter does, when it has a second thread already. usage: loaded LIBRARY */
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <shmem.h>
#include <stdio.h>
#include <unistd.h>

#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))

static long word;

static void *idle(void *argument)
{
    pause();
    return argument;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    assert(argc == 2 && pthread_create(&thread, NULL, idle, NULL) == 0);
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    assert(library);
    CALL(shmem_init)();
    const int me = CALL(shmem_my_pe)(), next = (me + 1) % CALL(shmem_n_pes)();
    long *block = CALL(shmem_malloc)(sizeof *block);
    /* The variable is not mapped, and the heap is. The fence orders the two ways. */
    CALL(shmem_long_p)(&word, next + 1, next);
    CALL(shmem_fence)();
    CALL(shmem_long_p)(block, 1, next);
    CALL(shmem_long_wait_until)(block, SHMEM_CMP_EQ, 1);
    assert(word == me + 1 && CALL(shmem_ptr)(block, next) && !CALL(shmem_ptr)(&word, next));
    CALL(shmem_finalize)();
    assert(dlclose(library) == 0);
    puts("passed");
    return 0;
}
