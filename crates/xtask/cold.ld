/*
 * Gathers the code that a plugin call almost never runs, so that the rest lies together. The kernel maps a
 * program 64 KiB at a time, and with the two mixed every call would map nearly all of it.
 *
 * This changes only the order of the code. A pattern that matches nothing, or too much, costs time and no more.
 */
SECTIONS {
  .text.cold : {
    /* Rust's panic reports. */
    *(.text._R*3std*backtrace* .text._R*5gimli4read* .text._R*9addr2line*new* .text.*miniz_oxide*)
    *(.text.*14rustc_demangle2v0* .text.*14rustc_demangle6legacy* .text.*flt2dec* .text.*fmt5float*)

    /* Other programs, GC, CHECK, and the reference's leftovers. */
    *(.text.*7process* .text.*6invoke* .text.*4ipam3run* .text.*9reference* .text.*2gc* .text.*5check* .text.*verify*)

    /* The plugins that few pods use, and the libraries that only they need. */
    *(.text.*4dhcp* .text.*dhcproto* .text.*hickory* .text.*4idna* .text.*icu_* .text.*signal_hook* .text.*4mpmc* .text.*3net6socket*)
    *(.text.*6device* .text.*3sbr* .text.*3vrf* .text.*static_ipam* .text.*7flannel* .text.*regex_lite* .text.*dec2flt*)

    /* Those of podman's chain, which then find their code together. */
    *(.text.*8firewall* .text.*4dbus* .text.*9firewalld* .text.*6tuning*)

    /* What the C library brings along: formatted I/O, locales, loading libraries, and unwinding. */
    *printf*.o(.text) *scanf*.o(.text) *strto*.o(.text) *fileops.o(.text) *wgenops.o(.text) *strops.o(.text)
    *gconv*.o(.text) *locale*.o(.text) *loadmsgcat.o(.text) *loadarchive.o(.text) *gettext.o(.text) *plural*.o(.text)
    *dl-open.o(.text) *dl-close.o(.text) *dl-deps.o(.text) *dl-cache.o(.text) *dl-version.o(.text) *unwind-*.o(.text)

    /* String functions for processors other than today's usual ones, and for wide characters. */
    *-sse*.o(.text*) *-rtm.o(.text*) *cmp_l-*.o(.text*) *case_l-*.o(.text*) *wcs*-*.o(.text*) *wmem*-*.o(.text*)
  }
} INSERT BEFORE .text;
