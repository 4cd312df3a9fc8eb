//! Gives the shared library its soname, and makes that name resolve in the build directory.

use std::path::PathBuf;

const SONAME: &str = "libphoton.so.1";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // The progress thread and the exit handler outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // `OUT_DIR` is PROFILE/build/PACKAGE/out. The link may exist already, and an installed library
    // does not need it.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    if let Some(profile) = out.ancestors().nth(3) {
        let _ = std::os::unix::fs::symlink("libphoton.so", profile.join(SONAME));
    }
}
