//! Builds the stand-in for libfabric that `standin.h` describes.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use photon_testkit::headers;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/standin");
const SOURCES: [&str; 4] = ["providers.c", "objects.c", "transfers.c", "wire.c"];

/// Compiles the stand-in with more `arguments`, unless that has been done since its folder changed. Gives
/// nothing if libfabric's headers are [missing](photon_testkit::missing).
pub fn build(name: &str, arguments: &[&str]) -> Option<PathBuf> {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _alone = BUILDING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut contents = DefaultHasher::new();
    for file in std::fs::read_dir(FOLDER).unwrap() {
        std::fs::read(file.unwrap().path()).unwrap().hash(&mut contents);
    }
    let built = format!("standin-{:x}-{name}", contents.finish());
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(built);
    if !built.exists() {
        headers::are_installed("libfabric-dev", "#include <rdma/fabric.h>", &["-w"])
            .then_some(())?;
        let unfinished = built.with_extension(std::process::id().to_string());
        let status = Command::new("cc")
            .current_dir(FOLDER)
            .args(["-O1", "-g", "-Wall", "-Werror", "-pthread"])
            .args([SOURCES.as_slice(), arguments, &["-ldl"]].concat())
            .args([OsStr::new("-o"), unfinished.as_os_str()])
            .status();
        assert!(status.unwrap().success(), "the stand-in does not compile");
        std::fs::rename(unfinished, &built).unwrap();
    }
    Some(built)
}

/// A value for `PHOTON_FABRIC_LIBRARY`.
pub fn library() -> Option<PathBuf> {
    build("libfabric.so", &["-shared", "-fPIC", "-Wl,-Bsymbolic,--version-script=exports.map"])
}
