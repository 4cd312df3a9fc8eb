//! Where the program's executable lies in this process.

use std::ffi::{c_int, c_void};
use std::ops::Range;

/// The same executable gives the same lists on every PE, each at addresses of its own.
#[derive(Default)]
pub struct Image {
    /// Global and static variables.
    pub variables: Vec<Range<usize>>,
    /// For each of those, where the part that comes from the file ends. The rest starts as zeros.
    pub initialised_ends: Vec<usize>,
    /// Constants that the loader has written addresses into, and has then made read-only.
    pub relocated: Range<usize>,
    /// The other constants, and code.
    pub constants: Vec<Range<usize>>,
    /// Whether it was linked with `-static`, and so has the C library's variables too.
    pub has_c_library: bool,
}

impl Image {
    pub fn find() -> Self {
        let mut image = Self::default();
        // SAFETY: the callback gets what it expects.
        unsafe { libc::dl_iterate_phdr(Some(read_first), (&raw mut image).cast()) };
        image
    }
}

/// The first object is the executable.
unsafe extern "C" fn read_first(
    object: *mut libc::dl_phdr_info,
    _: usize,
    image: *mut c_void,
) -> c_int {
    // SAFETY: the loader describes its headers, and `find` gives the image.
    let (base, headers, image) = unsafe {
        let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
        ((*object).dlpi_addr as usize, headers, &mut *image.cast::<Image>())
    };
    let of_kind = |kind| headers.iter().filter(move |header| header.p_type == kind);
    let at = |address| base.wrapping_add(address as usize);
    let range = |header: &libc::Elf64_Phdr| at(header.p_vaddr)..at(header.p_vaddr + header.p_memsz);
    image.has_c_library = of_kind(libc::PT_INTERP).next().is_none();
    image.relocated = of_kind(libc::PT_GNU_RELRO).next().map(range).unwrap_or_default();
    for header in of_kind(libc::PT_LOAD).filter(|header| header.p_flags & libc::PF_R != 0) {
        let mut range = range(header);
        if image.relocated.contains(&range.start) {
            range.start = image.relocated.end;
        }
        if header.p_flags & libc::PF_W == 0 {
            image.constants.push(range);
        } else if !range.is_empty() {
            image.variables.push(range);
            image.initialised_ends.push(at(header.p_vaddr + header.p_filesz));
        }
    }
    1
}
