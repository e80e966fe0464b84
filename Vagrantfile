# A Debian machine with memtrace installed: vagrant up, vagrant ssh, sudo /vagrant/tools/demo
# Hypervisors hide PEBS and IBS, so the timer and faults are the sources there.
Vagrant.configure("2") do |config|
  config.vm.box = "debian/bookworm64"
  config.vm.hostname = "memtrace"
  # rsync works with every provider, and keeps the link memtrace/bpf as it is.
  config.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__args: ["--archive", "--delete"]

  %w[virtualbox libvirt].each do |provider|
    config.vm.provider provider do |machine|
      machine.cpus = 2
      machine.memory = 8192
    end
  end

  config.vm.provision "shell", inline: "/vagrant/tools/setup"
end
