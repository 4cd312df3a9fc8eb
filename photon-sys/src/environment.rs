//! Options that a device's library takes only from the environment.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::lock;

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// Runs `call` in an environment that also has `defaults`, except those that the user has set.
///
/// `setenv` may free the list while another thread reads it. So the list is exchanged for a longer
/// copy, which is never freed, and then put back.
pub fn with_defaults<T>(defaults: &[&'static CStr], call: impl FnOnce() -> T) -> T {
    static COPIES: Mutex<Vec<Vec<usize>>> = Mutex::new(Vec::new());
    let mut copies = lock(&COPIES);
    // SAFETY: `environ` is an aligned pointer that lives as long as the process.
    let current = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let (theirs, mut list) = (current.load(Acquire), Vec::new());
    // SAFETY: the list is absent or ends in a null. As for `getenv`, nobody changes it meanwhile.
    unsafe {
        while !theirs.is_null() && !(*theirs.add(list.len())).is_null() {
            list.push((*theirs.add(list.len())).expose_provenance());
        }
    }
    let unset = |entry: &&&CStr| {
        let name = entry.to_str().ok().and_then(|entry| entry.split('=').next());
        name.and_then(std::env::var_os).is_none()
    };
    list.extend(defaults.iter().filter(unset).map(|entry| entry.as_ptr().expose_provenance()));
    list.push(0);
    let place = copies.iter().position(|copy| *copy == list).unwrap_or_else(|| {
        copies.push(list);
        copies.len() - 1
    });
    let ours = copies[place].as_mut_ptr().cast();
    // Release: a thread that finds the copy finds it filled.
    current.store(ours, Release);
    let result = call();
    // If the call has set a variable of its own, its list stays.
    let _ = current.compare_exchange(ours, theirs, Release, Relaxed);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_lasts_for_the_call_and_overrides_nothing() {
        let read = || ["A_DEFAULT", "PATH"].map(|name| std::env::var(name).ok());
        let [absent, path] = read();
        let inside = with_defaults(&[c"A_DEFAULT=1", c"PATH=none"], read);
        assert_eq!(inside, [Some("1".into()), path.clone()]);
        assert_eq!((absent, read()), (None, [None, path]));
    }
}
