//! Binds a loaded library's calls of its own functions to those functions.
//!
//! The loader binds such calls to the first definition in the process, which may be a preloaded
//! library's. `RTLD_DEEPBIND` prevents that only if nobody has loaded the library yet. It also
//! makes the library bypass a preloaded `malloc`, and sanitizers refuse it. So we rewrite the
//! library's global offset table instead, which gives what `-Bsymbolic-functions` would have.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, ptr, slice};

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym, dl_phdr_info};

const DT_NULL: u64 = 0;
const DT_PLTRELSZ: u64 = 2;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_JMPREL: u64 = 23;
const STT_FUNC: u8 = 2;
const SHN_UNDEF: u16 = 0;

/// The types of relocation that store a symbol's address: absolute, `GLOB_DAT` and `JUMP_SLOT`.
const ADDRESS_RELOCATIONS: &[u32] = if cfg!(target_arch = "x86_64") {
    &[1, 6, 7]
} else if cfg!(target_arch = "aarch64") {
    &[257, 1025, 1026]
} else {
    &[]
};

struct Request<'a> {
    address: usize,
    prefixes: &'a [&'a str],
    outcome: io::Result<()>,
}

/// Makes the library that contains `address` call its own functions, of those whose names start
/// with one of `prefixes`. It does not matter how it was loaded, or which calls are bound already.
pub fn bind_to_itself(address: usize, prefixes: &[&str]) -> io::Result<()> {
    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, request: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description of an object, which stays loaded during the
        // call, and `request` is the one below.
        let (object, request) = unsafe {
            let headers = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (Object { base: (*info).dlpi_addr as usize, headers }, &mut *request.cast::<Request>())
        };
        let is_wanted = object.flags_at(request.address).is_some();
        if is_wanted {
            request.outcome = object.rebind(request.prefixes);
        }
        is_wanted.into()
    }
    if ADDRESS_RELOCATIONS.is_empty() {
        return Err(io::Error::other("that is implemented only for x86-64 and aarch64"));
    }
    let mut request = Request { address, prefixes, outcome: Err(io::ErrorKind::NotFound.into()) };
    // The loader holds a lock while it calls `visit`. So two copies of this code, as in the drop-in
    // and in `libinfiniccl`, never change a page's protection at the same time.
    // SAFETY: `visit` gets the request that it expects, and nothing else uses that meanwhile.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut request).cast()) };
    request.outcome
}

/// An object that the loader has mapped and relocated.
struct Object<'a> {
    base: usize,
    headers: &'a [Elf64_Phdr],
}

impl Object<'_> {
    fn rebind(&self, prefixes: &[&str]) -> io::Result<()> {
        let (Some(symbols), Some(names)) = (self.table(DT_SYMTAB), self.table(DT_STRTAB)) else {
            return Err(io::Error::other("it has no dynamic symbols"));
        };
        let all = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)];
        let all = all.into_iter().filter_map(|(table, size)| self.relocations(table, size));
        for relocation in all.flatten() {
            let (index, kind) = ((relocation.r_info >> 32) as usize, relocation.r_info as u32);
            if !ADDRESS_RELOCATIONS.contains(&kind) {
                continue;
            }
            // SAFETY: a relocation's index is within the symbol table, and a symbol's name is a C
            // string in the string table. The loader has relied on both.
            let (symbol, name) = unsafe {
                let symbol = &*symbols.cast::<Elf64_Sym>().add(index);
                (symbol, CStr::from_ptr(names.cast::<c_char>().add(symbol.st_name as usize)))
            };
            let is_own_function = symbol.st_shndx != SHN_UNDEF && symbol.st_info & 0xf == STT_FUNC;
            let is_selected = prefixes.iter().any(|it| name.to_bytes().starts_with(it.as_bytes()));
            if is_own_function && is_selected {
                let offset = symbol.st_value.wrapping_add_signed(relocation.r_addend);
                self.store(self.at(relocation.r_offset), self.at(offset))?;
            }
        }
        Ok(())
    }

    /// Writes `value` to the word at `slot`, which a relocation names.
    fn store(&self, slot: usize, value: usize) -> io::Result<()> {
        let is_data = self.flags_at(slot).is_some_and(|flags| flags & libc::PF_W != 0);
        if !is_data || slot & (align_of::<usize>() - 1) != 0 {
            return Err(io::Error::other("it has a relocation that is not of a word of its data"));
        }
        // SAFETY: `sysconf` only returns a number.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page_of = |address: usize| address & !(page_bytes - 1);
        // The loader has made these pages read-only, and has rounded both ends down.
        let is_read_only = self
            .segments(libc::PT_GNU_RELRO)
            .any(|(range, _)| (page_of(range.start)..page_of(range.end)).contains(&slot));
        let protect = |protection| {
            let page = ptr::with_exposed_provenance_mut(page_of(slot));
            // SAFETY: the page holds only this object's data, and stays readable.
            if is_read_only && unsafe { libc::mprotect(page, page_bytes, protection) } != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(())
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        // SAFETY: the word is aligned and now writable, as checked above. It holds a function's
        // address, and a thread that calls through it meanwhile gets the old one or the new one.
        let word = unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(slot)) };
        word.store(value, Ordering::Release);
        protect(libc::PROT_READ)
    }

    fn relocations(&self, table: u64, size: u64) -> Option<&[Elf64_Rela]> {
        let count = self.dynamic_entry(size)? as usize / size_of::<Elf64_Rela>();
        // SAFETY: the dynamic section says that this table is mapped, and has that many entries.
        Some(unsafe { slice::from_raw_parts(self.table(table)?.cast(), count) })
    }

    /// The table that the dynamic section lists under `tag`.
    fn table(&self, tag: u64) -> Option<*const c_void> {
        // glibc adds the base to such an entry, unless the section is read-only. musl does not.
        let entry = self.dynamic_entry(tag).filter(|&entry| entry != 0)?;
        let address = if entry as usize >= self.base { entry as usize } else { self.at(entry) };
        self.flags_at(address).map(|_| ptr::with_exposed_provenance(address))
    }

    fn dynamic_entry(&self, wanted: u64) -> Option<u64> {
        let (range, _) = self.segments(libc::PT_DYNAMIC).next()?;
        let first = ptr::with_exposed_provenance::<[u64; 2]>(range.start);
        // SAFETY: the segment is mapped, and consists of pairs of a tag and a value.
        let entries = unsafe { slice::from_raw_parts(first, range.len() / size_of::<[u64; 2]>()) };
        let mut entries = entries.iter().take_while(|[tag, _]| *tag != DT_NULL);
        entries.find_map(|&[tag, value]| (tag == wanted).then_some(value))
    }

    /// The flags of the mapped segment that contains `address`, if this object has one.
    fn flags_at(&self, address: usize) -> Option<u32> {
        self.segments(libc::PT_LOAD).find_map(|(it, flags)| it.contains(&address).then_some(flags))
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        let headers = self.headers.iter().filter(move |header| header.p_type == kind);
        headers.map(|it| (self.at(it.p_vaddr)..self.at(it.p_vaddr + it.p_memsz), it.p_flags))
    }

    fn at(&self, offset: u64) -> usize {
        self.base.wrapping_add(offset as usize)
    }
}
