//! Makes the library's entry points and its headers from one [table].

mod entries;
mod header;
mod routine;
mod table;
mod types;

use std::fs;
use std::io::Result;
use std::path::PathBuf;

const SONAME: &str = "libphoton_shmem.so.1";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=include");
    println!("cargo::rerun-if-changed=src/arithmetic.c");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // Its threads, and its handlers for exit and fork, outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    cc::Build::new().file("src/arithmetic.c").opt_level(3).compile("arithmetic");

    let out = PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    let rows = table::rows();
    fs::write(out.join("entries.rs"), entries::write(&rows))?;

    // `OUT_DIR` is PROFILE/build/PACKAGE/out. The headers go beside the libraries, with a link that
    // resolves the soname there, and may exist already.
    let profile = out.ancestors().nth(3).unwrap_or(&out);
    let _ = std::os::unix::fs::symlink("libphoton_shmem.so", profile.join(SONAME));
    let include = profile.join("shmem-include");
    fs::create_dir_all(&include)?;
    for name in ["shmem.h", "pshmem.h"] {
        let template = fs::read_to_string(format!("include/{name}.in"))?;
        fs::write(include.join(name), header::fill(&template, &rows))?;
    }
    Ok(())
}
