/* Compiler attributes. */
#ifndef PHOTON_ATTRIBUTES_H
#define PHOTON_ATTRIBUTES_H

#ifdef __GNUC__
#define PHOTON_ATTRIBUTE(...) __attribute__((__VA_ARGS__))
#define PHOTON_EXTENSION __extension__
#else
#define PHOTON_ATTRIBUTE(...)
#define PHOTON_EXTENSION
#endif

/* For the calls that are made most often: it saves a jump. */
#if defined(__GNUC__) && __GNUC__ >= 6 && !defined(__clang__)
#define PHOTON_DIRECT PHOTON_ATTRIBUTE(noplt)
#else
#define PHOTON_DIRECT
#endif

#define PHOTON_PUBLIC PHOTON_ATTRIBUTE(visibility("default"))
#define PHOTON_INTERNAL PHOTON_ATTRIBUTE(visibility("internal"))
#define PHOTON_PACKED PHOTON_ATTRIBUTE(packed)
#define PHOTON_ALIGNED(N) PHOTON_ATTRIBUTE(aligned(N))
#define PHOTON_UNUSED PHOTON_ATTRIBUTE(unused)

#endif
