//! The engine's modules import each other in one direction, and the C library stays out of it.

use std::fs;
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The text of a module's files.
fn text_of(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| text_of(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

/// The names that follow `prefix` in `text`, outside comments.
fn names_after<'a>(prefix: &'a str, text: &'a str) -> impl Iterator<Item = &'a str> {
    // A file's tests import that file.
    let is_code =
        |line: &&str| !line.trim_start().starts_with("//") && *line != "    use super::*;";
    let code = text.lines().filter(is_code);
    let rests = code.flat_map(move |line| line.split(prefix).skip(1));
    rests.filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

/// Each module in `folder`, in the order of its `mod.rs`, with the others there that it imports.
fn imports(folder: &Path) -> Vec<(String, Vec<String>)> {
    let listing = fs::read_to_string(folder.join("mod.rs")).unwrap();
    let inside = folder.strip_prefix(root().join("photon-core/src")).unwrap().to_str().unwrap();
    let absolute = format!("crate::{}::", inside.replace('/', "::"));
    let module = |name: &str| {
        let (text, is_file) = (text_of(&folder.join(name)), !folder.join(name).is_dir());
        let relative = names_after(if is_file { "super::" } else { "super::super::" }, &text);
        (
            name.to_owned(),
            names_after(&absolute, &text).chain(relative).map(str::to_owned).collect(),
        )
    };
    names_after("mod ", &listing).map(module).collect()
}

fn folders(folder: PathBuf) -> Vec<PathBuf> {
    let paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir()).flat_map(folders).chain([folder.clone()]).collect()
}

#[test]
fn each_module_of_the_engine_imports_only_those_before_it() {
    let modules = imports(&root().join("photon-core/src/engine"));
    assert!(modules.iter().any(|(name, uses)| name == "probe" && uses.contains(&"control".into())));
    for (index, (name, uses)) in modules.iter().enumerate() {
        let known = |used: &&String| modules[..=index].iter().any(|(lower, _)| lower == *used);
        let upward: Vec<_> = uses.iter().filter(|used| !known(used)).collect();
        assert!(upward.is_empty(), "{name} imports {upward:?}");
    }
}

#[test]
fn no_folder_of_the_engine_has_a_circle() {
    for folder in folders(root().join("photon-core/src/engine")) {
        let mut left = imports(&folder);
        while !left.is_empty() {
            let names: Vec<_> = left.iter().map(|(name, _)| name.clone()).collect();
            left.retain(|(name, uses)| {
                uses.iter().any(|used| used != name && names.contains(used))
            });
            assert!(left.len() < names.len(), "there is a circle among {names:?}");
        }
    }
}

#[test]
fn the_c_library_reaches_past_the_public_api_through_one_module() {
    let text = text_of(&root().join("photon-capi/src"));
    let mut reached: Vec<_> = names_after("internal::", &text).collect();
    reached.dedup();
    assert_eq!(reached, ["c"]);
    assert!(!text.contains("photon_core"));
}
