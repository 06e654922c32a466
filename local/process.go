//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// supervisor runs a runtime between two small shells, all in one new process group, so that a
// pod needs no host to end it and is never known by a process id, which a stranger may inherit.
//
// The first shell waits for the runtime, records its exit status and kills the group. The second
// waits for a line on the stop pipe and ends the group. Each alone holds one named pipe open,
// which is how any host can tell that it lives. Its files are:
//
//	3 the stop pipe    4 the alive pipe    5 the process file    6 the port's reservation
const supervisor = `echo $$ >&5
trap '' HUP INT QUIT TERM
(read -r _ <&3; kill -s TERM 0; command -p sleep 1; kill -s KILL 0) 4>&- &
exec 3>&-
trap : HUP INT QUIT TERM
(exec "$@" 2>&1 4>&- 5>&- 6>&-)
echo $? >&5
kill -s KILL 0`

// A launch is all that a pod's process is given.
type launch struct {
	template Template
	program  string
	port     int

	stop, alive, process, reservation, output *os.File
}

// furnish fills a new pod's folder. The host holds the pipes from here until it has forked, so
// the pod counts as alive meanwhile, and a request to stop waits in the pipe for the supervisor.
func (l *launch) furnish(p podDir) (err error) {
	if err := os.MkdirAll(p.path(workDir), 0o700); err != nil {
		return err
	}
	const appendOnly = os.O_WRONLY | os.O_CREATE | os.O_APPEND
	var errs [5]error
	l.stop, errs[0] = makePipe(p.path(stopPipe))
	l.alive, errs[1] = makePipe(p.path(alivePipe))
	l.process, errs[2] = os.OpenFile(p.path(processFile), appendOnly, 0o600)
	// A file rather than a pipe, so that printing neither kills nor blocks a pod that has no host.
	l.output, errs[3] = os.OpenFile(p.path(outputFile), appendOnly, 0o600)
	l.port, l.reservation, errs[4] = reservePort()
	return errors.Join(errs[:]...)
}

func (l *launch) close() {
	for _, f := range []*os.File{l.stop, l.alive, l.process, l.reservation, l.output} {
		f.Close()
	}
}

// makePipe opens a new named pipe at both ends, so that its reader never meets an end of file.
// It avoids os.OpenFile, which would make the shell's read non-blocking.
func makePipe(path string) (*os.File, error) {
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		return nil, &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	return openPipe(path, syscall.O_RDWR)
}

func openPipe(path string, mode int) (*os.File, error) {
	fd, err := syscall.Open(path, mode|syscall.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

func (m *machine) start(p podDir, l *launch) error {
	stop, err := openPipe(p.path(stopPipe), syscall.O_WRONLY|syscall.O_NONBLOCK)
	if err != nil {
		return err
	}
	cmd := exec.Command("/bin/sh", append([]string{"-c", supervisor, p.name(), l.program}, l.template.arguments(l.port)...)...)
	cmd.Dir = p.path(workDir)
	cmd.Env = l.template.environ(cmd.Dir, l.port)
	cmd.Stdout = l.output
	cmd.ExtraFiles = []*os.File{l.stop, l.alive, l.process, l.reservation}
	// A session, not only a group, so that the terminal's Ctrl-C leaves draining to the host.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		stop.Close()
		return err
	}
	m.mu.Lock()
	m.children[p] = stop
	m.mu.Unlock()
	go func() {
		_ = cmd.Wait() // always "killed": the runtime's own status is in the process file
		m.stopChild(p) // in case the first shell was killed alone
		m.podChanged(p)
	}()
	return nil
}

// stopChild stops a pod that was started here. It works even if the pod's folder was removed.
func (m *machine) stopChild(p podDir) {
	m.mu.Lock()
	stop := m.children[p]
	delete(m.children, p)
	m.mu.Unlock()
	if stop != nil {
		_, _ = stop.WriteString("\n") // fails if the pod has ended already
		stop.Close()
	}
}

// knock reports whether a process holds one of the pod's pipes, and if so sends it the message.
func (p podDir) knock(pipe, message string) (held bool, err error) {
	f, err := openPipe(p.path(pipe), syscall.O_WRONLY|syscall.O_NONBLOCK)
	if errors.Is(err, syscall.ENXIO) || missing(err) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	if message != "" {
		_, _ = f.WriteString(message) // fails if the holder has just ended
	}
	return true, f.Close()
}

// stop ends the pod's processes and waits for that.
func (p podDir) stop(ctx context.Context) error {
	if _, err := p.knock(stopPipe, "\n"); err != nil {
		return err
	}
	asked := time.Now()
	return await(ctx, func() (bool, error) {
		stopper, err1 := p.knock(stopPipe, "")
		leader, err2 := p.knock(alivePipe, "")
		if leader && time.Since(asked) > 2*time.Second {
			// Someone has killed or frozen the second shell. The first holds its pipe at this
			// moment, so the group that it leads is still the pod's.
			if group, _ := p.process(); group > 1 {
				_ = syscall.Kill(-group, syscall.SIGKILL) // fails if the pod has just ended
			}
		}
		return !stopper && !leader, errors.Join(err1, err2)
	})
}

// process returns the id of the pod's process group and its runtime's exit status. Each is -1
// until the supervisor has written it.
func (p podDir) process() (group, status int) {
	group, status = -1, -1
	if data, err := os.ReadFile(p.path(processFile)); err == nil {
		_, _ = fmt.Sscan(string(data), &group, &status)
	}
	return group, status
}

// failure says why the pod has ended, or nothing if it may still be running.
func (p podDir) failure(wasReady bool) string {
	if alive, err := p.knock(alivePipe, ""); alive || err != nil {
		return ""
	}
	var reason string
	switch group, status := p.process(); {
	case group < 0:
		return "the process never started"
	case status < 0:
		reason = "the process was killed, or the machine restarted"
	case status > 128 && status < 128+32:
		reason = fmt.Sprintf(exitedFormat+" (%v)", status, syscall.Signal(status-128))
	default:
		reason = fmt.Sprintf(exitedFormat, status)
	}
	// A function may print its secrets, and may be loaded before its record says so.
	if words := p.lastWords(); words != "" && !wasReady {
		reason += fmt.Sprintf(" after printing %q", words)
	}
	return reason
}
